"""A linear layer, a LoRA adapter and the dropout on its input, as one node for autograd."""
