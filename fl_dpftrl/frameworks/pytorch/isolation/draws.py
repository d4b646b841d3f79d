"""Dropout and noise for a chunk of rows, each of which draws from a stream of its own.

A row then draws the same whatever chunk it is in, and however often it is tried. With new draws for
a retry, another row's failure would decide which of a row's draws are kept.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from fl_dpftrl.aggregation.randomness import derive
from fl_dpftrl.frameworks.pytorch import private
from fl_dpftrl.frameworks.pytorch.isolation.tape import opaque

# A mask's odds need fewer bits than a uniform value, and masks are most of what a model draws.
_MASK_BITS, _VALUE_BITS = 16, 24


class RowDraws:
    """Its public methods stand in for PyTorch's inside `vmap`, and return None to decline."""

    def __init__(self, key: bytes, tags: Tensor, device: torch.device) -> None:
        self._key, self._tags, self._device = key, tags, device
        self._draws = 0

    def dropout(
        self, input: Tensor, p: float, training: bool, inplace: bool, axes: int | None = None
    ) -> Tensor | None:
        """With `axes`, whole channels of that many axes are dropped."""
        if not training or p == 0:
            return input
        if not 0 < p < 1 or (axes and input.ndim != axes + 2):
            return None
        shape = (*input.shape[:2], *[1] * axes) if axes else input.shape
        dropped = round(p * 2**_MASK_BITS)
        mask = self._draw(shape, _MASK_BITS, lambda x: x.ge_(dropped).mul_(1 / (1 - p))).to(input)
        return input.mul_(mask) if inplace else input * mask

    def rand(self, *size: Any, normal: bool = False, **options: Any) -> Tensor | None:
        if not size or options.keys() - {"dtype", "device"}:
            return None
        shape = size if isinstance(size[0], int) else size[0]
        dtype = options.get("dtype") or torch.get_default_dtype()
        if not dtype.is_floating_point or (dtype.itemsize < 4 and not normal):  # It could give 1.
            return None
        values = self._draw(shape, _VALUE_BITS, _normal if normal else lambda x: x / 2**_VALUE_BITS)
        return values.to(options.get("device") or torch.get_default_device(), dtype)

    def rand_like(self, input: Tensor, **options: Any) -> Tensor | None:
        return self.rand(input.shape, **{"dtype": input.dtype, "device": input.device} | options)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        if not 0 < dropout_p < 1:
            return None
        if enable_gqa:
            key, value = (
                x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value)
            )
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        causal = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else None
        for mask in (causal, attn_mask):
            if mask is not None and mask.dtype == torch.bool:
                scores = scores.masked_fill(~mask, -math.inf)
            elif mask is not None:
                scores = scores + mask
        # As in PyTorch's own attention, a query that may see nothing gives zeros.
        odds = private.safe_softmax(scores, -1).to(value.dtype)
        return self.dropout(odds, dropout_p, training=True, inplace=False) @ value

    def _draw(self, shape: Sequence[int], bits: int, change: Callable[[Tensor], Tensor]) -> Tensor:
        """`change` is given uniform whole numbers of so many `bits`, as float32."""
        self._draws += 1
        key, size, rows = derive(self._key, self._draws), math.prod(shape), len(self._tags)
        if self._device.type == "cpu":
            numbers = _on_host(key, rows, size, bits)
        else:
            numbers = partial(_on_device, key, size, bits, self._device)
        values = opaque(lambda tags: change(numbers(tags)), self._tags)
        return private.add_batch_dim(values, 0, private.current_level()).view(shape)


def _normal(numbers: Tensor) -> Tensor:
    half = 2 ** (_VALUE_BITS - 1)
    return numbers.sub_(half).add_(0.5).div_(half).erfinv_().mul_(math.sqrt(2))


def _on_host(key: bytes, rows: int, size: int, bits: int) -> Callable[[Tensor], Tensor]:
    """AES in counter mode, for all rows in one call. A block holds a tag and its place."""
    word = np.dtype(np.uint16 if bits == 16 else np.uint32)
    cipher = Cipher(algorithms.AES256(key), modes.ECB()).encryptor()
    blocks = np.empty((rows, -(-size * word.itemsize // 16), 2), np.int64)
    blocks[..., 1] = np.arange(blocks.shape[1])

    def numbers(tags: Tensor) -> Tensor:
        blocks[..., 0] = tags.numpy()[:, None]
        words = np.frombuffer(cipher.update(blocks.data.cast("B")), word).reshape(rows, -1)
        spare = 8 * word.itemsize - bits
        return torch.from_numpy((words >> spare if spare else words)[:, :size].astype(np.float32))

    return numbers


def _on_device(key: bytes, size: int, bits: int, device: torch.device, tags: Tensor) -> Tensor:
    values = torch.empty(len(tags), size, dtype=torch.float32, device=device)
    generator = torch.Generator(device)
    for line, tag in zip(values, tags.tolist(), strict=True):
        line.random_(2**bits, generator=generator.manual_seed(int.from_bytes(derive(key, tag)[:8])))
    return values
