"""The command line: ``python -m lbd demo`` and ``python -m lbd check``."""

import argparse
import sys
from collections.abc import Sequence

import torch

from lbd._cli import check as _check
from lbd._cli import demo as _demo


def _device(text: str) -> torch.device:
    try:
        return torch.ones(1, device=text).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"cannot use {text!r} ({reason}). Try cpu.") from error


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m lbd")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="speed up a small transformer, and tune its drop rates")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    demo.add_argument("--device", type=_device, default=default, help=f"default: {default}")
    commands.add_parser("check", help="compare this machine's kernels with the reference")
    arguments = parser.parse_args(argv)
    if arguments.command == "check":
        return 0 if _check.run() else 1
    _demo.run(arguments.device)
    return 0


if __name__ == "__main__":
    sys.exit(main())
