"""The paper's two figures, L1's whole trade between accuracy and sparsity, and log alpha."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure, SubFigure
from numpy.typing import NDArray
from scipy import integrate, special, stats

import lbd
from bench.papers import vd_linear
from bench.papers.vd_tables import PAPER, Results
from lbd_kernels import reference
from lbd_kernels.reference.variational import KL_CONSTANTS


def exact_kl(log_alpha: float) -> float:
    """The KL by quadrature: ``E log|mu + eps| - E log|eps|`` with ``mu^2 = 1 / alpha``."""
    mu = np.exp(-log_alpha / 2)

    def density(x: float) -> float:  # Of |mu + eps|.
        return stats.norm.pdf(x - mu) + stats.norm.pdf(x + mu)

    expected_log = integrate.quad(density, 0, mu + 12, weight="alg-loga", wvar=(0, 0))[0]
    return expected_log + (np.euler_gamma + np.log(2)) / 2


def _kl(panel: SubFigure) -> None:
    log_alpha = torch.linspace(-6, 8, 57, dtype=torch.float64)
    exact = np.array([exact_kl(value) for value in log_alpha.tolist()])
    curves = {
        f"{year} approximation": reference.kl_forward(
            torch.ones_like(log_alpha), log_alpha, constants=constants
        ).numpy()
        for year, constants in KL_CONSTANTS.items()
    }
    values, errors = panel.subplots(1, 2)
    values.plot(log_alpha, -exact, "k.", label="quadrature")
    for name, kl in curves.items():
        values.plot(log_alpha, -kl, label=name)
        errors.plot(log_alpha, kl - exact, label=f"{name}: at most {abs(kl - exact).max():.4f}")
    bound = np.log1p(np.exp(-log_alpha.numpy())) / 2
    values.plot(log_alpha, -bound, ":", color="0.5", label="without the sigmoid term")
    values.set(xlabel="log alpha", ylabel="-KL, nats")
    errors.set(xlabel="log alpha", ylabel="Error, nats")
    values.legend(frameon=False)
    errors.legend(frameon=False)
    panel.suptitle("The KL's approximations")


def _curves(panel: SubFigure, results: Results) -> None:
    def point(runs: list[dict[str, Any]]) -> list[float]:
        return [float(np.mean([r[score] for r in runs])) for score in ("sparsity", "accuracy")]

    every = panel.subplots(1, len(results), squeeze=False)[0]
    for axes, (case, methods) in zip(every, results.items(), strict=True):
        path = [
            point(list(runs)) for runs in zip(*(r["curve"] for r in methods["L1"]), strict=True)
        ]
        lbd.plot.accuracy_vs_sparsity(*np.transpose(path), ax=axes)
        axes.lines[-1].set(color="C1", label="L1, every penalty")
        for method, colour in {"VD-ARD": "C0", "L1": "C1", "RVM": "C2"}.items():
            if method in methods:
                axes.plot(
                    *100 * np.array(point(methods[method])),
                    "o",
                    color=colour,
                    markersize=8,
                    label=method,
                )
            if paper := PAPER[case].get(method):
                axes.plot(
                    100 * paper[1], 100 * paper[0], "x", color=colour, label=f"paper's {method}"
                )
        axes.set(title=case, ylabel="Test accuracy, %", ylim=(82, 98))
    every[-1].legend(frameon=False, fontsize="small")


def _histograms(panel: SubFigure, results: Results) -> None:
    every = panel.subplots(1, len(results), squeeze=False)[0]
    for axes, methods in zip(every, results.values(), strict=True):
        lbd.plot.log_alpha(methods["VD-ARD"][0]["log_alpha"], bins=40, ax=axes)


def _as_image(row: NDArray[Any]) -> NDArray[Any]:
    """Put the noise, if there is any, to the right of its digit."""
    side = 28 if len(row) == 784 else 8
    return np.hstack(list(row.reshape(-1, side, side)))


def _heat_maps(panel: SubFigure, case: str, log_alpha: list[list[float]]) -> None:
    noisy = "noise" in case
    every = panel.subplots(2 if noisy else 1, 6 if noisy else 10, squeeze=False)
    for axes in every.flat:
        axes.set_axis_off()
    if noisy:
        every[0, 0].imshow(_as_image(vd_linear.digits(0, True).train_x[0]), cmap="gray")
        every[0, 0].set_title("An input", fontsize="small")
    for label, (axes, row) in enumerate(zip(every[:, noisy:].flat, log_alpha, strict=False)):
        image = axes.imshow(_as_image(special.expit(row)), vmin=0, vmax=1)
        axes.set_title(str(label), fontsize="small")
    panel.colorbar(image, ax=every, fraction=0.02, aspect=8)
    panel.suptitle(f"{case}: each class's dropout rates, alpha / (1 + alpha)")


def draw(results: Results) -> Figure:
    heights = [
        3.2,
        *[3.4, 2.2] * bool(results),
        *(2.8 if "noise" in case else 1.6 for case in results),
    ]
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    panels = iter(figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0])
    _kl(next(panels))
    if results:
        _curves(next(panels), results)
        _histograms(next(panels), results)
    for case, methods in results.items():
        _heat_maps(next(panels), case, methods["VD-ARD"][0]["log_alpha"])
    return figure
