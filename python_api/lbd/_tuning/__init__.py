"""Fitting drop rates on held-out data."""
