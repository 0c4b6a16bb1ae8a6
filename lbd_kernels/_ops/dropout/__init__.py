"""Bernoulli dropout: its plan, its autograd, and its forms for torch's tools."""
