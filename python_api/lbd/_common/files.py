"""What the functions that save and load have in common."""

import os
import uuid
from pathlib import Path

from torch import nn


def check_arguments(caller: str, model: object, path: object, hint: str = "") -> None:
    if not isinstance(model, nn.Module) or not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"{caller} needs a module and a path, but got {type(model).__name__} and "
            f"{type(path).__name__}. Call it as {caller}(model, path).{hint}"
        )


def write_whole(path: str | os.PathLike[str], contents: bytes | memoryview) -> None:
    """Write a file, replacing an existing one only once the new one is whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist. Create it first.")
    scratch = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        scratch.write_bytes(contents)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
