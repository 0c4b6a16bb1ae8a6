"""Dropout, a residual, and LayerNorm or RMSNorm, as one kernel in each direction."""
