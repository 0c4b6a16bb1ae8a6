"""What can be known about the GPU kernels without a GPU, from their machine code."""
