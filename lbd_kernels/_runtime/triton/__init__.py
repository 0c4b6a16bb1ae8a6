"""What all Triton kernels share: their launcher and their noise."""
