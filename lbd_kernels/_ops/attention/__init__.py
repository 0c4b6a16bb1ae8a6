"""Attention, with dropout on its weights."""
