"""The kernels behind :mod:`lbd`. Only :mod:`lbd_kernels.reference` is public."""
