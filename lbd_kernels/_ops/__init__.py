"""A folder for each op. :mod:`lbd_kernels._runtime.ops` says what one holds."""
