"""The training objective: ``arm_loss`` and its checks, the KL term, the optimiser's groups."""
