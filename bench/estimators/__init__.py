"""The bias, variance and cost of each way of getting the rates' gradient."""
