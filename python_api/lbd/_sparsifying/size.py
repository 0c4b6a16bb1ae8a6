"""Refusing to ship a model that is larger than its Sparsifier was to make it."""

from lbd._layers.variational import VariationalLayer


def check_size(layers: list[VariationalLayer]) -> None:
    own = [layer for layer in layers if layer._share_to_keep is not None]
    total = sum(layer.weight.numel() for layer in own)
    kept = sum(layer._kept() for layer in own)
    asked = sum((layer._share_to_keep or 0) * layer.weight.numel() for layer in own)
    if kept > 1.02 * asked:
        raise ValueError(
            f"The Sparsifier was to keep {asked / total:.3g} of the weights, but this model has "
            f"{kept / total:.3g}. Train until sparsifier.at_size, and take no checkpoint from "
            "before then. Give an average of the weights to sparsifier.cut. To prune the model as "
            "it is, pass threshold=5."
        )
