"""From each old form of a file or a pickled state to today's. Anything else passes unchanged."""

from collections.abc import Mapping
from typing import Any


def _is_format(saved: Mapping[str, Any], *versions: int) -> bool:
    return type(saved.get("format")) is int and saved["format"] in versions


def conversion(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 2 has no stock rates, and quotes each call's source. Format 1 has no activations."""
    if not _is_format(saved, 1, 2):
        return saved
    for record in saved["layers"].values():
        if "num_features" in record["options"]:
            record["options"].setdefault("activation", None)
    return {**saved, "format": 3, "stock": {}}


def pruned_model(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 lacks the modules' widths."""
    return {**saved, "format": 2, "numbers": {}} if _is_format(saved, 1) else saved


def tuner_score(saved: Mapping[str, Any]) -> Any:
    """Format 1 knew only "average"."""
    return saved.get("score", "average")


def _balance(rule: Mapping[str, Any]) -> dict[str, Any]:
    """Format 2's gap was to the noisy training loss, and its spread was in squared nats."""
    gap, price, empty = rule["gap"], rule["price"], {"total": 0.0, "weight": 0.0, "spread": 0.0}
    added = price["total"] / (price["weight"] or 1) * gap["weight"]
    scatter = {**empty, "total": gap["spread"], "weight": gap["weight"]}
    return {
        **rule,
        **dict.fromkeys(["recent", "earlier", "last"], empty),
        "gap": {**gap, "total": gap["total"] + added, "spread": gap["weight"]},
        "scatter": {name: value / (gap["weight"] or 1) for name, value in scatter.items()},
        # Format 2 measured these in another unit, so they start again. The offsets keep their
        # effect.
        "felt": [empty for _ in rule["felt"]],
        "overall": 0.0,
    }


def tuner_state(saved: Mapping[str, Any], every: int, outcomes: Any) -> Mapping[str, Any]:
    """Format 1 kept no record of the past. It goes on at its old pace."""
    if _is_format(saved, 1):
        saved = {
            **saved,
            **{"format": 2, "score": tuner_score(saved), "every": every, "examples": 0},
            **{"first_pass": [], "losses": [], "history": []},
            "kinds": ["hidden"] * (len(saved["rule"]["means"]) - 1),
            "outcomes": {**dict.fromkeys(outcomes, 0), "used": saved["rule"]["updates"]},
        }
    if _is_format(saved, 2):
        rule = _balance(saved["rule"]) if saved["score"] == "eval" else saved["rule"]
        saved = {**saved, "format": 3, "rule": rule, "train_place": None}
    return saved


def layer(state: dict[str, Any]) -> dict[str, Any]:
    """A dropout layer of format 1 has its prior and its width as buffers."""
    if "_width" in state:
        return state
    own = {name: value for name, value in state.items() if name != "_widest"}
    return {**own, "_prior_logit": None, "_width": [state["_widest"]]}


def prediction(state: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    """Format 1 has the summaries of classes as attributes."""
    if "_classes" not in state:
        state["_classes"] = {name: state.pop(name) for name in fields}
    return state


def classifier(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no class weights."""
    return {"class_weight": None, **state}
