"""Sphinx's settings. The site's source is the whole checkout, so links also work on a git host."""

import sys
from typing import Any

import lbd

# transformers would import it, and PyPI's build does not load beside a CPU build of torch.
sys.modules["torchvision"] = None  # type: ignore[assignment]

project, author, release = "lbd-kernels", "the lbd-kernels authors", lbd.__version__
project_copyright = author
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/**",
    "bench/results/**",
    "**/_data/README.md",
]
myst_heading_anchors = 3
html_theme = "furo"

autodoc_default_options = {"members": True, "inherited-members": "Module"}
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True


def _skip(app: Any, what: str, name: str, member: Any, skip: bool, options: Any) -> bool:
    """Leave out what a class inherits from other libraries."""
    origin = getattr(getattr(member, "fget", member), "__module__", None) or ""
    return skip or not origin.startswith("lbd")


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", _skip)
