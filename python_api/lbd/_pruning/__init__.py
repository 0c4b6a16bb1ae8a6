"""From a trained variational model to a small one of stock layers."""
