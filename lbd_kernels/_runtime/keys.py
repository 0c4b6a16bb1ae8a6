"""The keys of the noise, for every device and mode.

A key comes from torch's generator, so that seeding and checkpointing treat it as any other noise.
It is a Python integer where possible: that costs a GPU no launch, and no saved-tensor hook can
round it. It is a tensor where a graph or a transform must draw it afresh each time.

One seed gives every process and every GPU the same numbers, and ARM needs independent masks. So
the rank and the device's index shift the key.
"""

import array
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from lbd_kernels._runtime.torch_private import count_dispatch_modes, has_process_group

Key = int | Tensor  # A tensor is one int64, on the device of the data.

_KEYS = 2**63 - 1
_SEED_FACTOR, _PLACE_FACTOR = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03  # Any large odd numbers.
_CPU = torch.device("cpu")
_offset_lock = threading.Lock()


def is_gpu(device: torch.device) -> bool:
    return device != _CPU and device.type == "cuda"  # The first test is much the quicker.


def is_capturing() -> bool:
    """Whether this thread's work is going into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def rank() -> int:
    return dist.get_rank() if has_process_group() else 0


def place(device: torch.device) -> int:
    """Return a number that differs between any two ranks or GPUs."""
    return rank() + (device.index or 0) * 2**32


def draw_tensor_key(device: torch.device) -> Tensor:
    shift = place(device)
    return torch.randint(-shift, _KEYS - shift, (), device=device)


class _Scratch(threading.local):
    """A tensor to draw into, on memory that Python can read without calling torch."""

    def __init__(self) -> None:
        memory = array.array("q", [0])
        with torch.inference_mode(False):
            self.parts = torch.frombuffer(memory, dtype=torch.int64).random_, memory


_scratch = _Scratch()


def _draw_cpu_key() -> Key:
    """Make the same draw as :func:`draw_tensor_key`, without allocating."""
    fill, memory = _scratch.parts
    if has_process_group():
        fill(-rank(), _KEYS - rank())
    else:
        fill(_KEYS)
    return memory[0]


@contextmanager
def one_cpu_key() -> Iterator[None]:
    """Give all of this thread's eager CPU calls the same key.

    Rewinding the generator would do the same, but only if no other thread drew from it.
    """
    _draw_cpu_key()
    parts = _scratch.parts
    _scratch.parts = (lambda *bounds: None), parts[1]  # type: ignore[assignment]
    try:
        yield
    finally:
        _scratch.parts = parts


def _gpu_key_source(device: torch.device) -> Callable[[], Key]:
    """Take the generator's seed and advance its offset, as torch's own kernels do."""
    shared_state = torch.cuda.default_generators[device.index or 0].graphsafe_get_state
    capturing = torch.cuda.is_current_stream_capturing
    own = (1 + (device.index or 0) * 2**32) * _PLACE_FACTOR & _KEYS

    def draw() -> Key:
        if capturing():
            return draw_tensor_key(device)
        # A second handle on the same state. Setting the default generator's own offset would make
        # cuDNN's recurrent layers build their dropout state again.
        generator = shared_state()
        with _offset_lock:
            offset = generator.get_offset()
            generator.set_offset(offset + 4)
        shift = own + rank() * _PLACE_FACTOR if has_process_group() else own
        return (generator.initial_seed() * _SEED_FACTOR + shift + offset) & _KEYS

    return draw


def key_source(device: torch.device) -> Callable[[], Key]:
    """Return the function that draws the key of an eager call on this device."""
    if is_gpu(device):
        return _gpu_key_source(device)
    return _draw_cpu_key if device == _CPU else functools.partial(draw_tensor_key, device)


@contextmanager
def generator_restored(device: torch.device) -> Iterator[None]:
    """Undo whatever is drawn on this device."""
    if device.type != "cuda":
        with torch.random.fork_rng([]):
            yield
        return
    # A second handle, for the reason given in _gpu_key_source.
    generator = torch.cuda.default_generators[device.index or 0].graphsafe_get_state()
    offset = generator.get_offset()
    try:
        yield
    finally:
        generator.set_offset(offset)


def key_tensor(key: Key, device: torch.device) -> Tensor:
    if isinstance(key, Tensor):
        return key.to(device)
    return torch.full((), key, dtype=torch.int64, device=device)


@torch.library.custom_op("lbd::draw_key", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _draw_key_op(like: Tensor) -> Tensor:
    return key_tensor(key_source(like.device)(), like.device)


@_draw_key_op.register_fake
def _fake_key(like: Tensor) -> Tensor:
    return like.new_empty((), dtype=torch.int64)


def draw_visible_key(device: torch.device) -> Tensor:
    """Draw the key that an eager call would, by an op that a dispatch mode can record.

    Checkpointing may run a block once under such a mode and once without, and needs the same mask.
    """
    if is_gpu(device) and not torch.compiler.is_compiling():
        if count_dispatch_modes():
            return _draw_key_op(torch.empty(0, device=device))
        return key_tensor(key_source(device)(), device)
    return draw_tensor_key(device)


def key_fingerprint(key: Key) -> int:
    """Return a number that is equal for two keys just drawn, if they are equal. It never waits."""
    if not isinstance(key, Tensor) or key.is_cpu:
        return int(key)
    if key.is_meta:
        return 0
    state = torch.get_device_module(key.device).get_rng_state(key.device)
    return hash(state.numpy().tobytes())
