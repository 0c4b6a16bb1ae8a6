import itertools

import pytest
import torch

from lbd.metrics import interval_coverage, pavpu


def pavpu_by_loops(prediction, target, uncertainty, threshold, size, void):
    verdicts = []
    for n, i, j in itertools.product(*map(range, (0, 0, 0), target.shape, (1, size, size))):
        patch = n, slice(i, i + size), slice(j, j + size)
        counted = target[patch] != void
        if counted.any():
            accurate = (prediction[patch] == target[patch])[counted].double().mean() > 0.5
            verdicts.append(bool(accurate) == bool(uncertainty[patch][counted].mean() <= threshold))
    return sum(verdicts) / len(verdicts)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_pavpu_counts_patches(size):
    target, uncertainty = torch.randint(3, (3, 9, 14)), torch.rand(3, 9, 14)
    target[0, :4] = 2
    maps = target.where(torch.rand(target.shape) > uncertainty, 1 - target), target, uncertainty
    thresholds = torch.tensor([0, 0.4, uncertainty[target != 2].mean(), 1])
    expected = [pavpu_by_loops(*maps, threshold, size, 2) for threshold in thresholds]
    options = {"patch_size": size, "ignore_index": 2}
    assert pavpu(*maps, threshold=thresholds, **options).tolist() == pytest.approx(expected)
    assert pavpu(*maps, **options).item() == pytest.approx(expected[2])


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_a_calibrated_model_covers_its_level(level):
    samples, noise = torch.randn(300, 5000, 2), torch.tensor([0.5, 2.0])
    target = torch.randn(5000, 2) + noise * torch.randn(5000, 2)
    coverage = interval_coverage(samples, target, level=level, noise_std=noise)
    assert coverage == pytest.approx(level, abs=0.02)
    low, high = samples.quantile(torch.tensor([1 - level, 1 + level]) / 2, 0)
    expected = ((low <= target) & (target <= high)).float().mean()
    assert interval_coverage(samples, target, level=level) == pytest.approx(
        expected.item(), abs=2e-4
    )
    assert expected < level - 0.1


C, U = torch.zeros(4, dtype=torch.int64), torch.ones(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pavpu(torch.ones(4, 3), C, U), "argmax"),
        (lambda: pavpu(C, C, U * torch.nan), "NaN"),
        (lambda: pavpu(C, C.tolist(), U), "as a tensor"),
        (lambda: pavpu(C, C, U, patch_size=2), "height, width"),
        (lambda: pavpu(C, C, U, patch_size=0), "positive"),
        (lambda: pavpu(C, C, U, ignore_index=0), "Every target"),
        (lambda: interval_coverage(torch.ones(9, 4, 1), U), "shape of one sample"),
        (lambda: interval_coverage(torch.ones(9, 4), U, level=95), "between 0 and 1"),
        (lambda: interval_coverage(torch.ones(9, 4), U, noise_std=-1), "positive"),
        (lambda: interval_coverage(torch.ones(9, 4), U, noise_std=U[:, None]), "broadcast"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
