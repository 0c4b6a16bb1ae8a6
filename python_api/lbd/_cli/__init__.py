"""The commands of ``python -m lbd``."""
