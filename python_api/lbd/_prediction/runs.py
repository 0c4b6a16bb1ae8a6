"""One run of a model with its noise on, in which a listener is handed each call of torch's."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode

from lbd._common.modes import eagerly, modes
from lbd._common.modules import all_modules, name_in
from lbd._common.replay import rng_states
from lbd._common.sampling import eval_flags, is_noisy
from lbd._prediction.heads import Makers, Output, pick
from lbd._prediction.isolation import ModelState, copied
from lbd._prediction.noise import NOISE
from lbd._prediction.operations import Traits, targets_of, traits_of
from lbd._prediction.routing import in_training, routed
from lbd._prediction.sites import REWRITTEN, Sites

# A listener gets each call's function, traits, arguments, keywords and the tensors it writes to.
Listener = Callable[[Any, Traits, Any, dict[str, Any], list[Tensor]], Any]


def _just_run(function: Any, traits: Traits, args: Any, kwargs: Any, targets: Any) -> Any:
    return function(*args, **kwargs)


class _Mode(TorchFunctionMode):
    """It also keeps torch's transformer layers off their fused path, which calls no dropout."""

    def __init__(self, runs: "Runs", listener: Listener, makers: Makers | None) -> None:
        super().__init__()
        self._runs, self._listener, self._makers = runs, listener, makers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits, kwargs, runs = traits_of(func), kwargs or {}, self._runs
        if traits.describes:
            return func(*args, **kwargs)
        if func in REWRITTEN and (rewritten := runs.sites.rewrite(func, args, kwargs)):
            with self:  # torch has set the mode aside, and it must see the new calls.
                return rewritten()
        runs.has_met_noise |= func in NOISE
        targets = targets_of(traits, args, kwargs)
        for target in map(debug_unwrap, targets):
            if runs.state.covers(target):
                runs.state.keep(target)
        before = rng_states(()) if traits.is_foreign else None
        result = self._listener(func, traits, args, kwargs, targets)
        if before and not all(map(torch.equal, before.values(), rng_states(()).values())):
            runs.foreign_draw = str(func)
        if self._makers is not None:
            self._makers.note(traits.name, args, result, targets)
        return result


def _is_scripted_dropout(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and "Dropout" in module.original_name


class Runs:
    """Runs a model on its arguments, inside :meth:`noise_on`. Each run has the same start."""

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        output: Output,
        shared: bool,
    ) -> None:
        self.model, self.args, self.kwargs, self.output = model, args, kwargs, output
        self.modules, self.shared = all_modules(model), shared
        self.sites, self.state = Sites(model, shared), ModelState(self.modules)
        self.has_met_noise = self._has_run = False
        self.foreign_draw: str | None = None  # An operator that has drawn noise in the last run.
        # The present run's copies of the arguments' parts, by the originals' ids.
        self.copies: dict[int, Any] = {}
        self.gated: Iterable[nn.Module] = ()  # Those that drop only in training mode.
        # The modules whose noise no function mode can see. It is turned on for all threads.
        self.unseen = [module for module in self.modules if _is_scripted_dropout(module)]
        self._is_parallel = any(
            isinstance(m, nn.DataParallel) and m.device_ids for m in self.modules
        )
        if self._is_parallel:  # Its copies of the layers run on other threads.
            self.unseen += filter(is_noisy, self.modules)

    def need_to_see(self, option: str) -> None:
        if self.unseen:
            raise ValueError(
                f"{option} cannot reach the noise in {name_in(self.model, self.unseen[0])}, which "
                "is scripted or inside nn.DataParallel. Pass the plain module, or leave out "
                f"{option}."
            )

    def nothing_random(self) -> RuntimeError:
        return RuntimeError(
            f"Nothing random ran in this {type(self.model).__name__}, so its uncertainty would be "
            'zero. If its dropout rates are 0, run lbd.convert(model, "frozen", p=0.1) first. If '
            "it has no dropout, pass insert= to convert as well."
        )

    @contextmanager
    def noise_on(self) -> Iterator[None]:
        if self.shared:
            self.need_to_see("share_masks")
        with ExitStack() as stack:
            flags = eval_flags(self.modules) | dict.fromkeys(self.unseen, True)
            # Tensors made in inference mode have no count of writes, and no gradients.
            for context in (torch.inference_mode(False), torch.no_grad(), modes(flags), eagerly()):
                stack.enter_context(context)
            for module in () if self._is_parallel else self.modules:
                if (forward := self.sites.forward_for(module)) is not None:
                    stack.enter_context(routed(module, forward))
            stack.callback(self.state.restore)
            yield

    def _refuse_new_layers(self) -> None:
        """The mode would find a new ``nn.Dropout``, but not the noise of any layer."""
        for layer in self.state.new_layers():
            has_parts = layer._modules or layer._parameters or layer._buffers
            if has_parts or not type(layer).__module__.startswith("torch.nn."):
                raise RuntimeError(
                    f"The model gave itself a new {type(layer).__name__} as it ran, so mc_predict "
                    "has undone the run. Call the model once on this input in eval(), and then "
                    "try again."
                )

    def _call(self, mode: _Mode, finish: Callable[[Any], Any]) -> Any:
        if self._has_run:
            self.state.restore()
        self._has_run, self.copies, self.foreign_draw = True, {}, None
        args, kwargs = copied((self.args, self.kwargs), self.copies)
        self.state.trained.update(self.gated)
        with ExitStack() as stack:
            for module in self.gated:
                stack.enter_context(routed(module, in_training(module)))
            with mode:
                result = self.model(*args, **kwargs)
                self._refuse_new_layers()
                return finish(result)

    def run(self, listener: Listener = _just_run, makers: Makers | None = None) -> Tensor:
        """Return the output that the caller picks. The listener sees the picking too."""
        return self._call(_Mode(self, listener, makers), lambda result: pick(result, self.output))

    def whole_result(self, listener: Listener) -> Any:
        return self._call(_Mode(self, listener, None), lambda result: result)
