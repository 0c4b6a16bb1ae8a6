"""Letting timm and transformers load beside a CPU build of torch.

Both import torchvision. PyPI's is built for CUDA, so it cannot load its operators there, and then
fails for want of two of them. Nothing here uses either. The Makefile has its environment run
``allow_torchvision`` at start-up, so this file imports nothing slow.
"""

import sys


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        """It finds nothing, but is asked just before torchvision would fail."""
        if name == "torchvision._meta_registrations":
            torch = sys.modules["torch"]
            for missing in [op for op in ("nms", "qnms") if not hasattr(torch.ops.torchvision, op)]:
                schema = "(Tensor a, Tensor b, float c) -> Tensor"
                torch.library.define(f"torchvision::{missing}", schema)


def allow_torchvision() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
