"""``mc_predict``."""
