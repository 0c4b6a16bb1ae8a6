"""Reading image files."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bench.report import BenchError


def pngs(folder: Path) -> list[Path]:
    """List a folder's PNG files, without the hidden companions that macOS adds."""
    return sorted(path for path in folder.glob("*.png") if not path.name.startswith("."))


def read(
    path: Path, source: str, *, labels: bool = False, size: tuple[int, int] | None = None
) -> NDArray[np.uint8]:
    """Return (height, width, 3) colours, or with ``labels`` the stored values, in that ``size``."""
    try:
        with Image.open(path) as file:
            image = file if labels else file.convert("RGB")
            if size is not None:
                how = Image.Resampling.NEAREST if labels else Image.Resampling.BILINEAR
                image = image.resize(size[::-1], how)
            return np.array(image)
    except (OSError, SyntaxError, ValueError) as error:
        raise BenchError(f"{path} is cut short or is not an image ({error}). {source}") from error
