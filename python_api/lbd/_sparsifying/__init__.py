"""Training variational layers down to a size that the user names."""
