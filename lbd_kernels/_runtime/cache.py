"""Where lbd keeps what it has built or timed."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("LBD_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lbd-kernels"
