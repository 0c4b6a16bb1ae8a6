"""Scoring a recommender's rankings, and the two recommenders that need no training loop."""

from collections.abc import Callable

import torch
from torch import Tensor

from bench.papers.ratings import HeldOut, Matrix

Recommender = Callable[[Tensor], Tensor]  # From what users liked, to a score for every item.
METRICS = {"recall_20": "Recall@20", "recall_50": "Recall@50", "ndcg_100": "NDCG@100"}
_BATCH = 500


def dense(matrix: Matrix) -> Tensor:
    return torch.from_numpy(matrix.toarray())


def _metrics(scores: Tensor, given: Tensor, hidden: Tensor) -> dict[str, Tensor]:
    ranked = scores.masked_fill(given > 0, -torch.inf).topk(min(100, scores.shape[1])).indices
    hits, count = hidden.gather(1, ranked).double(), hidden.sum(1).long()
    discounts = 1 / torch.arange(2, hits.shape[1] + 2).double().log2()
    ideal = discounts.cumsum(0)[count.clamp(max=100) - 1]
    recalls = {f"recall_{k}": hits[:, :k].sum(1) / count.clamp(max=k) for k in (20, 50)}
    return recalls | {"ndcg_100": hits @ discounts / ideal}


def score(
    recommend: Recommender, users: HeldOut, most_batches: int | None = None
) -> dict[str, list[float]]:
    """Return each user's metrics, as Liang et al. (2018) define them."""
    result: dict[str, list[float]] = {name: [] for name in METRICS}
    for start in range(0, users.given.shape[0], _BATCH)[:most_batches]:
        given, hidden = (dense(part[start : start + _BATCH]) for part in users)
        for name, values in _metrics(recommend(given).cpu(), given, hidden).items():
            result[name] += values.round(decimals=5).tolist()
    return result


def popularity(train: Matrix) -> Recommender:
    counts = torch.from_numpy(train.sum(0))
    return lambda given: counts.expand_as(given)


def ease(train: Matrix, penalty: float) -> Recommender:
    """Ridge regression of each item on all the others, in closed form (Steck 2019)."""
    gram = dense(train.T @ train)
    gram.diagonal().add_(penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    weights = inverse.div_(-inverse.diagonal()).fill_diagonal_(0)
    return lambda given: given @ weights
