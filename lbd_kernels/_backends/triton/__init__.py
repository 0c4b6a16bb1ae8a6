"""The Triton kernels. :mod:`lbd_kernels._backends.triton.backend` launches them."""
