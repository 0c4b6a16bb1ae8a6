"""The hash of the CPU kernels' sources, which their binary carries.

Python started in a checkout imports the checkout's ``lbd_kernels``, and finds the installed binary.
The two must agree on every argument. ``setup.py`` runs this file too, where there is no torch.
"""

import hashlib
from pathlib import Path

CSRC = Path(__file__).parents[2] / "csrc"  # Only in a checkout.
_PATTERNS = "binding.cpp", "common/*.h", "cpu/*.cpp", "cpu/*.h", "cpu/*.inl"


def of_sources() -> str | None:
    """Return the hash, or None in an installed package, whose binary came with it."""
    if not (CSRC / "cpu" / "philox_simd.inl").is_file():
        return None
    paths = [path for pattern in _PATTERNS for path in sorted(CSRC.glob(pattern), key=str)]
    text = "".join(path.read_text(encoding="utf-8") for path in paths)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
