"""Pretrained models and LeNets, cut to a size by the Sparsifier and by its peers."""
