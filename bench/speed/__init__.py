"""Timings: of the layer alone, and of whole training steps."""
