"""The layers, and what a dropout call does inside ``arm_loss``."""
