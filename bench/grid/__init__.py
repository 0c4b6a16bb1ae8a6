"""One tuned run against a grid search over fixed rates."""
