"""The tensors behind the KV pages, in full precision or quantised.

A quantised vector is first multiplied by a fixed random rotation. That spreads its few large channels over
all of them and leaves each about Gaussian, so one scale a vector and one set of levels fit every model.
Dot products do not notice a rotation, so attention rotates the query and the result, never the cache.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specdec_core.backends.hardware import lazy_zeros
from specdec_core.errors import ModelError
from specdec_core.models.layers import Attention, Layer

PAGE_SIZE = 16  # tokens
MAX_GROUPS = 2  # as Batch in attention.h

STORAGE = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": torch.int8,
    "int4": torch.uint8,  # two codes a byte: channel i in the low bits, and i + head_dim / 2 in the high
}
# The 16 levels with the least squared error for a Gaussian (Lloyd-Max), scaled to whole numbers.
LEVELS = (-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127)
LEVEL_RMS = 46.5  # that Gaussian's standard deviation


@dataclass(frozen=True, slots=True)
class KvShape:
    """The shape of the KV in a group of layers that share a page table."""

    layers: tuple[int, ...]
    num_heads: int
    head_dim: int
    window: int = 0  # pages further behind than this are freed; 0 keeps all

    @staticmethod
    def of(layers: Sequence[Layer]) -> list["KvShape"]:
        """Group the layers that have KV: first those with full attention, then the sliding ones."""
        groups: dict[tuple[int, int, int], list[int]] = {}
        for index, layer in enumerate(layers):
            if isinstance(mixer := layer.mixer, Attention) and mixer.has_own_kv:
                groups.setdefault((mixer.window, mixer.num_kv_heads, mixer.head_dim), []).append(index)
        if len(groups) > MAX_GROUPS:
            raise ModelError(
                f"The model has {len(groups)} shapes of attention, and at most {MAX_GROUPS} are supported."
            )
        return [KvShape(tuple(groups[key]), *key[1:], window=key[0]) for key in sorted(groups)]

    def page_bytes(self, kv_dtype: str) -> int:
        quantised_bytes = {"int8": self.head_dim + 4, "int4": self.head_dim // 2 + 4}
        vector_bytes = quantised_bytes.get(kv_dtype, self.head_dim * STORAGE[kv_dtype].itemsize)
        return 2 * len(self.layers) * self.num_heads * PAGE_SIZE * vector_bytes


class KvLayer:
    """One layer's pages. Keys lie token-last in memory, which is how the CPU kernel multiplies by them."""

    def __init__(self, shape: KvShape, kv_dtype: str, num_pages: int, device: torch.device, group: int = 0) -> None:
        def zeros(*size: int, dtype: torch.dtype = STORAGE[kv_dtype]) -> torch.Tensor:
            size = (num_pages, shape.num_heads, *size)
            return lazy_zeros(size, dtype) if device.type == "cpu" else torch.zeros(size, dtype=dtype, device=device)

        self.group = group
        self.vector_shape = (shape.num_heads, shape.head_dim)
        width = shape.head_dim // 2 if kv_dtype == "int4" else shape.head_dim
        self.keys = zeros(width, PAGE_SIZE).transpose(2, 3)  # both are indexed [page, head, token, channel]
        self.values = zeros(PAGE_SIZE, width)
        is_quantised = not self.keys.is_floating_point()
        self.key_scales = zeros(PAGE_SIZE, dtype=torch.float32) if is_quantised else None
        self.value_scales = zeros(PAGE_SIZE, dtype=torch.float32) if is_quantised else None
        self.rotation = _rotation(shape.head_dim).to(device) if is_quantised else None
        self.unrotation = None if self.rotation is None else self.rotation.T.contiguous()
        self.levels = torch.tensor(LEVELS, dtype=torch.int8, device=device)

    def write(self, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Store keys and values of shape [num_tokens, num_heads, head_dim]."""
        at = (slots // PAGE_SIZE, slice(None), slots % PAGE_SIZE)
        for pool, scales, x in ((self.keys, self.key_scales, keys), (self.values, self.value_scales, values)):
            if scales is None:
                pool[at] = x.to(pool.dtype)
            else:
                pool[at], scales[at] = self.quantise(self.rotate(x))

    def read(self, pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The pages' keys and values, still rotated, as [num_heads, len(pages) * PAGE_SIZE, head_dim]."""
        return self._read(self.keys, self.key_scales, pages), self._read(self.values, self.value_scales, pages)

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.rotation is None else (x.float() @ self.rotation).to(x.dtype)

    def unrotate(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.unrotation is None else (x.float() @ self.unrotation).to(x.dtype)

    def quantise(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes and the scales of rotated vectors."""
        x = x.float()
        if self.keys.dtype == torch.int8:
            scale = x.abs().amax(-1).clamp_min(1e-20) / 127
            return (x / scale[..., None]).round().to(torch.int8), scale
        levels = self.levels.float()
        norm = x.norm(dim=-1).clamp_min(1e-15)
        in_levels = x * (LEVEL_RMS * x.shape[-1] ** 0.5 / norm[..., None])
        codes = torch.bucketize(in_levels.contiguous(), (levels[1:] + levels[:-1]) / 2)
        low, high = codes.chunk(2, dim=-1)
        return (low | high << 4).to(torch.uint8), norm / levels[codes].norm(dim=-1)  # keeps the vector's length

    def _read(self, pool: torch.Tensor, scales: torch.Tensor | None, pages: torch.Tensor) -> torch.Tensor:
        x = pool[pages]
        if x.dtype == torch.uint8:
            x = self.levels[torch.cat([x & 15, x >> 4], dim=-1).long()]
        if scales is not None:
            x = x * scales[pages][..., None]
        return x.transpose(0, 1).flatten(1, 2)


KvCache = dict[int, KvLayer]  # by layer index


class KvStore:
    """A group's pages, in one allocation so that tokens are copied in all layers at once."""

    def __init__(self, shape: KvShape, kv_dtype: str, num_pages: int, device: torch.device, group: int) -> None:
        whole = KvLayer(shape, kv_dtype, len(shape.layers) * num_pages, device, group)
        pools = {name: getattr(whole, name) for name in ("keys", "values", "key_scales", "value_scales")}
        self._pools = {name: pool.unflatten(0, (-1, num_pages)) for name, pool in pools.items() if pool is not None}
        self.layers: KvCache = {index: copy.copy(whole) for index in shape.layers}
        for name, pool in self._pools.items():
            for layer, part in zip(self.layers.values(), pool, strict=True):
                setattr(layer, name, part)

    def copy_page(self, source: int, target: int) -> None:
        for pool in self._pools.values():
            pool[:, target] = pool[:, source]

    def copy_token(self, source_slot: int, target_slot: int) -> None:
        source, source_offset = divmod(source_slot, PAGE_SIZE)
        target, target_offset = divmod(target_slot, PAGE_SIZE)
        for pool in self._pools.values():
            pool[:, target, :, target_offset] = pool[:, source, :, source_offset]


def _rotation(size: int) -> torch.Tensor:
    """A random rotation. It is seeded, so that a request which moves to another replica keeps its output."""
    gaussian = torch.randn(size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    q, r = torch.linalg.qr(gaussian)
    return (q * r.diagonal().sign()).float().contiguous()
