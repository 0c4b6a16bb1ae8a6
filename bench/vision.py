"""Letting timm and transformers load beside a CPU build of torch."""

import importlib

import torch


def import_torchvision() -> None:
    """Both import it. Built for CUDA, it cannot load its operators beside a CPU build of torch,
    and then fails for want of two of them. Nothing here uses either.
    """
    try:
        importlib.import_module("torchvision")
    except ModuleNotFoundError:
        pass
    except RuntimeError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        importlib.import_module("torchvision")
