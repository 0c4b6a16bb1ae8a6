"""The command line of the benchmarks."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from bench.report import BenchError

# Each module has run(arguments).
COMMANDS = {
    "kernels": ("bench.speed.kernels", "the layer's time and saved bytes, beside nn.Dropout"),
    "attention": (
        "bench.speed.attention",
        "attention with dropout, beside torch's with and without",
    ),
    "models": ("bench.speed.models", "real models' steps, beside stock dropout and none"),
    "finetune": ("bench.speed.finetune", "DINOv2 with drop path, stock and converted"),
    "fused": ("bench.speed.fused", "the layer with a fused bias, activation and residual"),
    "steps": ("bench.speed.steps", "time and memory of whole training steps, beside nn.Dropout"),
    "scaling": ("bench.speed.scaling", "a step at ten times the batch, and memory over many steps"),
    "estimators": ("bench.estimators.command", "bias, variance and cost of the rates' gradients"),
    "variational": ("bench.speed.variational", "sampling, the KL and LeNets, beside eager PyTorch"),
    "gpu": ("bench.gpu.command", "every check and timing that needs a GPU, within ten minutes"),
    "gpu-audit": ("bench.audit.command", "the GPU kernels' machine code; it needs no GPU"),
    "launches": ("bench.launches.command", "launches and host time of GPU calls; it needs no GPU"),
    "grid": ("bench.grid.command", "one run with RateTuner against a grid search over rates"),
    "compress": ("bench.compress.command", "pretrained models cut to a size, beside two peers"),
    "uncertainty": ("bench.uncertainty.command", "mc_predict's scores on three pretrained models"),
    "predict": ("bench.uncertainty.cost", "mc_predict's time and memory, beside a plain loop"),
    "uci": ("bench.papers.uci", "regression on eight UCI sets (Boluki et al. 2020, Table 1)"),
    "toy": ("bench.papers.toy", "gradient estimates beside the exact one, on two hidden units"),
    "cifar10": ("bench.papers.cifar10", "VGG19 on CIFAR-10, with four kinds of dropout"),
    "camvid": ("bench.papers.camvid", "FC-DenseNet-103 on CamVid, with four kinds of dropout"),
    "sivae": (
        "bench.papers.sivae",
        "collaborative filtering on MovieLens, beside Mult-VAE and EASE",
    ),
    "vd-ard": ("bench.papers.vd_ard", "sparse linear models and LeNets (Molchanov et al. 2016)"),
}
# gpu reports its own backends' faults.
_UNTIMED = {"gpu", "gpu-audit", "launches", "toy", "uci", "uncertainty"}
_CPU_ONLY = {"estimators", "grid", "compress", "predict", "vd-ard"}


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="benchmarks:\n"
        + "\n".join(f"  {name:13}{summary}" for name, (_, summary) in COMMANDS.items()),
    )
    add = parser.add_argument
    add("name", nargs="?", choices=COMMANDS, help="without one, kernels and then steps")
    add("--out", type=Path, default=Path("bench-out"), help="for tables, JSON and plots")
    add("--data", type=Path, help="experiments: the folder that holds the data")
    add(
        "--preset",
        choices=("smoke", "reduced", "paper"),
        default="paper",
        help="smoke only shows that it runs; reduced is quicker than the full run, the default",
    )
    add("--only", nargs="+", metavar="TEXT", help="only cases whose names contain one of these")
    add("--device", help="timings, cifar10, camvid, sivae: by default the GPU if there is one")
    add("--threads", type=_count, nargs="+", default=[1, 2], help="timings: CPU thread counts")
    add("--jobs", type=_count, default=1, help="experiments: how many runs to train at once")
    add("--trial", type=_count, metavar="STEPS", help="cifar10, camvid, sivae: stop this soon")
    add("--weights", type=Path, help="cifar10: torchvision's VGG19 file, for the paper preset")
    add("--reuse", type=Path, help="grid: an earlier grid.json, whose runs without the tuner stand")
    add("--allow-reference", action="store_true", help="timings: go on without the kernels")
    return parser


def require_kernels(arguments: argparse.Namespace, on_cpu: bool) -> None:
    import lbd
    from bench.speed.timing import pick_device

    with warnings.catch_warnings(record=True) as reasons:
        backend = lbd.backend("cpu" if on_cpu else pick_device(arguments))
    if backend == "reference":
        raise BenchError(
            "This would time lbd's pure-PyTorch reference, and not its kernels. Run "
            "`python -m lbd check` to see why they are missing, or pass --allow-reference."
        )
    for reason in reasons:
        print(f"warning: {reason.message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        for name in [arguments.name] if arguments.name else ["kernels", "steps"]:
            command = importlib.import_module(COMMANDS[name][0])
            if name not in _UNTIMED and not arguments.allow_reference:
                require_kernels(arguments, on_cpu=name in _CPU_ONLY)
            command.run(arguments)
    except ModuleNotFoundError as error:
        print(f"error: {error}. Run: pip install '.[bench]'", file=sys.stderr)
        return 2
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
