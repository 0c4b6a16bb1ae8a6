"""Swapping lbd's layers into a model and out again."""
