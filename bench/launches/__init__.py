"""What a GPU call costs the host, measured without a GPU."""
