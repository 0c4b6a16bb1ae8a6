"""Variational dropout: local reparameterisation, and the KL."""
