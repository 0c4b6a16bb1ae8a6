"""``save_conversion`` and ``load_conversion``. ``conversions.py`` describes their file."""

import os

from torch import nn

from lbd._common.files import check_arguments
from lbd._conversion.edits import check_model
from lbd._formats import conversions, pretrained
from lbd_kernels import torch_private


def _unwrapped(model: nn.Module) -> nn.Module:
    """Take off DDP and torch.compile, whose names would not fit a plain model."""
    while (
        isinstance(model, nn.parallel.DistributedDataParallel)
        or torch_private.COMPILED_CHILD in model._modules
    ):
        model = next(model.children())
    return model


def save_conversion(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write what lbd adds to a model: its layers' places, options and learned rates.

    Save the weights as you always have, and this beside them. ``save_pretrained`` does so itself.
    An existing file keeps its permissions, and is replaced only once the new one is whole, and is
    known to load.
    """
    check_arguments("save_conversion", model, path)
    contents = conversions.gather(_unwrapped(model), {})
    if not contents.layers:
        raise ValueError(
            f"save_conversion found no lbd layer in this {type(model).__name__}. "
            "Pass the model that lbd.convert changed."
        )
    conversions.write(contents, path)


def load_conversion(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Convert a model in place as the saved one was, and give it that one's rates.

    If the file is damaged or does not fit, the model is left as it was. The file runs no code.

    Args:
        model: The same architecture, with its weights loaded. It may be converted already.
        path: The file that :func:`save_conversion` wrote.

    Example:
        >>> import lbd, tempfile
        >>> trained, fresh = (nn.Sequential(nn.Linear(4, 2), nn.ReLU()) for _ in range(2))
        >>> _ = lbd.convert(trained, "learnable", insert={nn.ReLU: 0.25})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save_conversion(trained, f"{folder}/lbd.pt")
        ...     load_conversion(fresh, f"{folder}/lbd.pt")
        >>> fresh[1].inserted_dropout.drop_prob
        tensor([0.2500])
    """
    check_arguments("load_conversion", model, path)
    check_model("load_conversion", model)
    model = _unwrapped(model)
    conversions.apply(model, conversions.read(path, model), path)
    pretrained.wrap_methods(model)
