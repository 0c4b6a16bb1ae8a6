"""Philox4x32-10 (Salmon et al. 2011), and the uniforms and normals that layers take from it."""

import math

import torch
from torch import Tensor

LEVELS = 65536
_WORD = 0xFFFFFFFF


def _multiply(constant: int, word: Tensor) -> tuple[Tensor, Tensor]:
    """Return the high and low words of a 64-bit product, without overflowing int64."""
    low = word * (constant & 0xFFFF)
    high = word * (constant >> 16) + (low >> 16)
    return high >> 16, ((high & 0xFFFF) << 16) | (low & 0xFFFF)


def philox4x32(counter: Tensor, key: Tensor) -> Tensor:
    """Return four random words ``[..., 4]`` for a counter ``[..., 4]`` and a key ``[..., 2]``.

    Every word is a 32-bit value held in an int64.

    Example:
        >>> words = philox4x32(torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0]))
        >>> [f"{word:08x}" for word in words.tolist()]
        ['6627e8d5', 'e169c58d', 'bc57ac4c', '9b00dbd8']
    """
    c0, c1, c2, c3 = counter.unbind(-1)
    k0, k1 = key.unbind(-1)
    for _ in range(10):
        high0, low0 = _multiply(0xD2511F53, c0)
        high1, low1 = _multiply(0xCD9E8D57, c2)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return torch.stack([c0, c1, c2, c3], dim=-1)


def uniforms(key: Tensor, count: int, *, start: int = 0) -> Tensor:
    """Return the float32 uniforms at positions ``start`` to ``start + count - 1``.

    Position ``p`` takes the ``p % 8``-th 16 bits of counter ``p // 8``, and is the midpoint of
    one of 65,536 equal cells of (0, 1). So ``1 - u`` is exact, and distributed as ``u`` is.

    Args:
        key: A 0-dimensional int64 tensor. The uniforms are made on its device.
        count: How many uniforms to return.
        start: The first position.
    """
    index = torch.arange(start // 8, (start + count + 7) // 8, device=key.device)
    zero = torch.zeros_like(index)
    words = philox4x32(
        torch.stack([index & _WORD, index >> 32, zero, zero], dim=-1),
        torch.stack([key & _WORD, (key >> 32) & _WORD]),
    )
    bits = torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten()
    return (bits[start % 8 : start % 8 + count].float() + 0.5) / LEVELS


def normals(key: Tensor, count: int, *, start: int = 0) -> Tensor:
    """Return the float32 standard normals at positions ``start`` to ``start + count - 1``.

    Positions ``2i`` and ``2i + 1`` are the Box-Muller transform of the :func:`uniforms` there:
    the first gives the radius and the second the angle. No value is larger than 4.86.
    """
    odd = start % 2
    u, v = uniforms(key, (odd + count + 1) // 2 * 2, start=start - odd).view(-1, 2).unbind(1)
    radius, angle = torch.sqrt(-2 * torch.log(u)), math.tau * (v - 0.5)
    pairs = -torch.stack([radius * torch.cos(angle), radius * torch.sin(angle)], dim=1)
    return pairs.flatten()[odd : odd + count]
