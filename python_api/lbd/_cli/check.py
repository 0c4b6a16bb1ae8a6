"""``python -m lbd check``."""

import torch

from lbd_kernels import check_backends


def run() -> bool:
    """Print a line for each backend and dtype, and return whether none failed."""
    print(f"torch {torch.__version__}; every kernel against the float64 reference")
    passed = []
    for label, skipped, fault in check_backends():
        if skipped:
            print(f"skipped  {label}: {skipped}")
            continue
        print(f"FAILED   {label}: {fault}" if fault else f"ok       {label}", flush=True)
        passed.append(fault is None)
    if not passed:
        print("No kernel was checked: this machine has only the reference.")
    elif not all(passed):
        print('Do not train on a backend that failed: call lbd.use_backend("reference") first.')
    return all(passed)
