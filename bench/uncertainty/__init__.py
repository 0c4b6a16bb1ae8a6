"""What the uncertainty from mc_predict is worth, and what it costs."""
