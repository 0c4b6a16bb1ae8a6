"""``python -m lbd check``."""

import torch

import lbd
from lbd_kernels import check_backends, check_races


def run() -> bool:
    """Print a line for each backend, dtype and race. Return whether all kernels are sound."""
    print(f"lbd {lbd.__version__}, torch {torch.__version__}")
    print("Every kernel against the float64 reference:")
    checked: dict[torch.device, bool] = {}
    failed = False
    for label, device, skipped, fault, ops in check_backends():
        checked[device] = checked.get(device, False) or not skipped
        failed |= bool(fault)
        if skipped:
            print(f"skipped  {label}: {skipped}")
        else:
            print(f"{'FAILED' if fault else 'ok':9}{label}: {fault or ', '.join(ops)}", flush=True)
    print("Races against torch's own kernels:")
    raced = False
    for card, contest, result in check_races():
        print(f"{card}, {contest}: {result}", flush=True)
        raced = True
    if not raced:
        print("none     They are run only on a GPU.")
    bare = [str(device) for device, any_kernel in checked.items() if not any_kernel]
    if bare:
        print(
            f"FAILED   No kernel loaded for {' or '.join(bare)}, so the slow reference would run."
        )
    if failed:
        print('Do not train on a backend that failed: call lbd.use_backend("reference") first.')
    return not (bare or failed)
