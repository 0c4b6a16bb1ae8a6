"""Dropout that learns its own rates, on fused kernels."""

from lbd import baselines, functional, integrations, metrics, plot
from lbd._backend import backend, use_backend
from lbd._conversion.convert import convert
from lbd._conversion.revert import revert
from lbd._formats import pickles as _pickles  # noqa: F401
from lbd._formats.storage import load_conversion, save_conversion
from lbd._layers.bernoulli import (
    LearnableDropout,
    LearnableDropout1d,
    LearnableDropout2d,
    LearnableDropout3d,
)
from lbd._layers.drop_path import LearnableDropPath
from lbd._layers.variational import VariationalConv1d, VariationalConv2d, VariationalLinear
from lbd._objective.arm import arm_loss
from lbd._objective.kl import kl_divergence
from lbd._objective.optim import param_groups
from lbd._prediction.predict import mc_predict
from lbd._pruning.inputs import skip_unused_inputs
from lbd._pruning.prune import prune, sparsity
from lbd._pruning.storage import load_pruned, save_pruned
from lbd._sparsifying.sparsifier import Sparsifier
from lbd._speed.compare import compare_speed
from lbd._tuning.schedule import RateSchedule
from lbd._tuning.tuner import RateTuner

__version__ = "0.3.0"

__all__ = [
    "LearnableDropPath",
    "LearnableDropout",
    "LearnableDropout1d",
    "LearnableDropout2d",
    "LearnableDropout3d",
    "RateSchedule",
    "RateTuner",
    "Sparsifier",
    "VariationalConv1d",
    "VariationalConv2d",
    "VariationalLinear",
    "arm_loss",
    "backend",
    "baselines",
    "compare_speed",
    "convert",
    "functional",
    "integrations",
    "kl_divergence",
    "load_conversion",
    "load_pruned",
    "mc_predict",
    "metrics",
    "param_groups",
    "plot",
    "prune",
    "revert",
    "save_conversion",
    "save_pruned",
    "skip_unused_inputs",
    "sparsity",
    "use_backend",
]


def __getattr__(name: str) -> object:
    # Not in __all__, so that `from lbd import *` does not need scikit-learn.
    if name == "sklearn":
        return __import__("lbd.sklearn").sklearn
    raise AttributeError(f"module 'lbd' has no attribute {name!r}")
