"""Timing a model with each kind of dropout."""
