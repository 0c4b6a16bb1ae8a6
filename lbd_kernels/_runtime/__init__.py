"""What all ops share. Nothing here names an op."""
