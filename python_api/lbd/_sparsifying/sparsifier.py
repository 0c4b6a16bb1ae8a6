"""``Sparsifier``: the KL's weight, and each step's work."""

import math
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lbd._common.modules import check_count, check_number
from lbd._common.sharding import is_fsdp
from lbd._layers.variational import VariationalLayer, variational_layers
from lbd._objective.kl import partial_kl
from lbd._pruning.running import Example
from lbd._pruning.variants import with_other_options
from lbd._sparsifying.averages import Averages, counterparts
from lbd._sparsifying.first_call import on_first_call
from lbd._sparsifying.groups import Groups
from lbd._sparsifying.reach import pin_fixed_widths
from lbd._sparsifying.schedule import Schedule
from lbd._sparsifying.state import State, read_state
from lbd._sparsifying.weights import QUIET, SingleWeights

_NOISE = 0.025  # What the noise on the weights that stay may add to the loss, in nats.
_WARM_UP = 0.15


def _check(model: nn.Module, keep: float) -> list[VariationalLayer]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Sparsifier needs a module, but got {type(model).__name__}. Pass the model."
        )
    if not 0 < keep <= 1:
        raise ValueError(
            f"keep is the share of the weights to end with, so it must be in (0, 1], not {keep}. "
            "For a quarter, pass 0.25."
        )
    if not (layers := variational_layers(model)):
        raise ValueError(
            f"This {type(model).__name__} has no variational layer. "
            'Call lbd.convert(model, "variational") first.'
        )
    if is_fsdp(model):
        raise ValueError("Sparsifier cannot rank weights that FSDP has sharded. Use DDP.")
    if any("weight" not in layer._parameters or layer.weight.is_meta for layer in layers):
        raise ValueError(
            "Sparsifier writes zeros into the weights, but one is parametrised or on the meta "
            "device. Remove the parametrisation, or load the weights first."
        )
    return layers


def _unmask(layer: VariationalLayer) -> None:
    """Lower any variance at which the layer's threshold would prune what the Sparsifier kept."""
    excess = (layer.log_alpha - min(layer.threshold - 0.5, 200)).clamp(min=0)
    layer.log_sigma2.sub_(excess.masked_fill(layer._signal(layer.weight) == 0, 0)).clamp_(min=-80)


class Sparsifier:
    """Trains a model's variational layers down to a size that you name.

    Add :meth:`penalty` to the loss in place of :func:`kl_divergence`, and call :meth:`step` after
    each step of the optimiser. It sets the KL's weight and its warm-up, and cuts a little at a
    time during the first 60% of the run. What it cuts is zero from then on. Then :func:`prune`
    gives the small model.

    Layers with ``group_sparsity`` lose whole neurons, channels and attention heads, ranked across
    layers by what each gives for its share of the weights and of the work. The layers that read a
    unit lose those inputs too, converted or not. Other variational layers lose single weights.

    A deep copy of the model that is kept as a moving average, as ``AveragedModel``'s is, gets the
    same cuts. Give an average of any other kind to :meth:`cut`.

    Args:
        model: A module with variational layers, or its DDP wrapper.
        keep: The share of those layers' weights to end with.
        total_steps: How many times :meth:`step` will be called.
        example_inputs: As for :func:`prune`. They show which units go together. By default the
            first training pass does, but a compiled model hides that.
        equal_widths: Take as many units from each block of one size, and no attention heads,
            for the option of :func:`prune` that has this name.

    Example:
        >>> import lbd
        >>> first = lbd.VariationalLinear(4, 20, group_sparsity=True)
        >>> model = nn.Sequential(first, nn.ReLU(), nn.Linear(20, 1))
        >>> optimizer = torch.optim.Adam(lbd.param_groups(model, rate_lr=0.05), lr=0.01)
        >>> sparsifier = Sparsifier(model, keep=0.25, total_steps=20)
        >>> for x in torch.randn(20, 32, 4):
        ...     optimizer.zero_grad()
        ...     ((model(x) - x[:, :1].abs()).square().mean() + sparsifier.penalty()).backward()
        ...     optimizer.step()
        ...     sparsifier.step()
        >>> lbd.prune(model, example_inputs=x)[0][0]
        Linear(in_features=4, out_features=5, bias=True)
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        keep: float,
        total_steps: int,
        example_inputs: Any = None,
        equal_widths: bool = False,
    ) -> None:
        self._keep = check_number("keep", keep)
        self._total = check_count("total_steps", total_steps, 1, "Count the optimiser's steps.")
        self._model, self._layers = model, _check(model, self._keep)
        self._equal, self._steps, self._asked = equal_widths, 0, False
        self._schedule = Schedule(self._keep, self._total)
        self._single = SingleWeights([m for m in self._layers if not m.group_sparsity])
        self._grouped = [layer for layer in self._layers if layer.group_sparsity]
        self._groups: Groups | None = None
        # A loaded state, held until the model's units and zeros are known.
        self._saved: State | None = None
        self._sized = False  # Whether the layers have been told their final sizes.
        self._averages = Averages(model, self._layers)
        self._hooks = ExitStack()
        weakref.finalize(self, self._hooks.close)
        if self._grouped and example_inputs is not None:
            self._find_units(model, *Example.every(example_inputs))
        elif self._grouped:
            find = weakref.WeakMethod(self._find_units)
            self._hooks.push(on_first_call(model, self._grouped, lambda *call: find()(*call)))  # type: ignore[misc]

    def _find_units(self, module: nn.Module, *examples: Example) -> None:
        options = [other for own in examples for other in with_other_options(module, own)]
        units = examples[0].units(module, [*examples[1:], *options])
        pin_fixed_widths(module, units, examples[0])
        groups = Groups(self._grouped, units, self._equal)
        if not self._steps:
            groups.check_reach(self._model, self._keep)
        self._restore(groups, self._saved)
        self._groups = groups

    def _restore(self, groups: Groups, saved: State | None) -> None:
        own = saved.groups if saved else None
        if saved and own and len(own["saliency"]) != len(groups.candidates):
            if saved.version > 1:
                raise ValueError(
                    f"The state is for {len(own['saliency'])} units, but this model has "
                    f"{len(groups.candidates)}. Convert it as the saved one was."
                )
            own = None  # The model's zeros will say what was cut, and the scores start anew.
        if groups.saliency is not None:
            groups.saliency.close()
        saliency = groups.watch()
        self._hooks.callback(saliency.close)
        if self.at_size:
            saliency.close()
        if own is not None:
            saliency.mean.copy_(torch.tensor(own["saliency"]))
            places = groups.candidates[torch.tensor(own["cut"], dtype=torch.long, device="cpu")]
            groups.set_gone(torch.zeros_like(groups.gone).index_fill(0, places, True))
        self._saved = saved if own is None and saved and saved.groups else None
        if self._saved is not None and self._asked:
            groups.recall()

    @property
    def at_size(self) -> bool:
        """Whether the last cut has been made. Choose a best model, or stop early, only after it."""
        return self._steps >= self._schedule.last_cut

    def penalty(self) -> Tensor:
        """Return the variational layers' KL with its weight, to add to the mean loss."""
        if not self._asked and self._steps:  # The run has been resumed.
            self._single.recall()
            if self._groups is not None and self._saved is not None:
                self._groups.recall()
        self._asked = True
        # At its best variance, a weight's noise costs the loss half of the KL's weight.
        weights = sum(layer.weight.numel() for layer in self._layers)
        # The geometric mean of the number of weights left now and at the end. So the KL is strong
        # enough to rank weights before they are cut.
        left = weights * math.sqrt(self._schedule.share(self._steps) * self._keep)
        warmth = min((self._steps + 1) / (_WARM_UP * self._total), 1)
        kl = torch.as_tensor(partial_kl(self._model, of_weights=True, tied=True))
        return kl * (warmth * 2 * _NOISE / left)

    @torch.no_grad()
    def step(self) -> None:
        """Count an optimiser step, and cut what is due. Every rank must call it."""
        if not self._asked:
            raise RuntimeError("The loss lacks the KL term. Add sparsifier.penalty() to it.")
        if self._grouped and self._groups is None:
            raise RuntimeError(
                "Sparsifier has seen no training pass of a module that holds all of the layers "
                "with group_sparsity. Call model.train(), or pass example_inputs."
            )
        self._steps, self._saved = self._steps + 1, None
        cutting = self._steps <= self._schedule.last_cut
        if cutting and self._groups is not None and self._groups.saliency is not None:
            self._groups.saliency.end_step(self._schedule.memory)
        for part in (self._groups, self._single):
            if part is not None and part.layers:
                part.hold()
                if self._schedule.is_due(self._steps):
                    part.cut_to(self._schedule.share(self._steps))
        if self._steps == self._schedule.last_cut:
            self._hooks.close()
        self._note_size()
        if self._schedule.is_round(self._steps) or self._steps == self._total:
            self._averages.look()
            for average in self._averages.found:
                self.cut(average)

    def _note_size(self) -> None:
        for layer in self._layers:
            if not self.at_size:
                layer._share_to_keep = self._keep
                continue
            _unmask(layer)  # Any step from here on may be the one that ships.
            if not self._sized:
                layer._share_to_keep = layer._kept() / max(layer.weight.numel(), 1)
        self._sized = self.at_size

    @torch.no_grad()
    def cut(self, average: nn.Module) -> None:
        """Make the cuts so far in a model that holds an average of this one's weights.

        It may be this model itself, after the average has been copied into it.
        """
        zeros = self._groups.zeros if self._groups is not None else []
        twins = counterparts(self._model, average, [*self._layers, *(own[0] for own in zeros)])
        if not twins:
            raise ValueError(
                f"This {type(average).__name__} lacks the layers of the Sparsifier's model. Pass "
                "a copy of that model, converted as it is."
            )
        for layer, dim, places in zeros:
            twins[layer].weight.index_fill_(dim, places.to(twins[layer].weight.device), 0)
        for layer, mask in zip(self._single.layers, self._single.masks, strict=False):
            cut = (mask == 0).to(twins[layer].weight.device)
            twins[layer].weight.masked_fill_(cut, 0)
            twins[layer].log_sigma2.masked_fill_(cut, QUIET)
        for layer in self._layers:
            twins[layer]._share_to_keep = layer._share_to_keep
            _unmask(twins[layer])

    def state_dict(self) -> dict[str, Any]:
        """Return the progress, in plain numbers. The zeros are in the model's own state."""
        groups, own = self._groups, None
        if self._saved is not None:
            return self._saved.written()
        if groups is not None and groups.saliency is not None:
            cut = groups.gone[groups.candidates].nonzero()[:, 0]
            own = {"saliency": groups.saliency.mean.tolist(), "cut": cut.tolist()}
        return State(self._steps, own).written()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a :meth:`state_dict`, in a Sparsifier that was built as that one was."""
        saved = read_state(state)
        if saved.steps and (saved.groups is None) == bool(self._grouped):
            raise ValueError(
                "Only one of this model and the saved one has layers with group_sparsity. Convert "
                "it as the saved one was."
            )
        before = self._steps, self._asked
        self._steps, self._asked = saved.steps, False
        try:
            if self._groups is None:
                self._saved = saved
            else:
                self._restore(self._groups, saved)
        except ValueError:
            self._steps, self._asked = before
            raise
