"""The CUDA kernels of ``csrc/cuda``: building and launching them."""
