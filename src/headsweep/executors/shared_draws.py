"""Draws the random numbers of each dropout mask once for a whole pack.

On a CPU, sampling the masks takes up to a third of a small model's step. Trials with the same seed generate the same
random numbers, so they can share them.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

MIN_ELEMENT_COUNT = 1000  # A mask with fewer elements is faster to draw than to look up.
MAX_CACHED_ELEMENT_COUNT = 16 << 20  # The cache's limit per step. Each element takes up to 12 bytes.


class _UniformDraw:
    """Uniform random samples, the global RNG state after sampling, and an LRU cache of masks by probability."""

    def __init__(self, element_count: int) -> None:
        uniform = torch.rand(element_count, dtype=torch.float64).numpy()
        self.final_state = torch.get_rng_state()
        self.get_mask = lru_cache(4)(lambda probability: torch.from_numpy((uniform < probability).view("uint8")))


class DropoutMaskCache:
    """Replaces the CPU kernel of `bernoulli_`, which every dropout variant calls, for the duration of a step."""

    def __init__(self) -> None:
        self._draws: dict[tuple[bytes, int], _UniformDraw] = {}
        """The cache, keyed by the generator's state before the draw and the element count."""
        self._verified: dict[tuple[Any, ...], bool] = {}
        """For each layout and probability, whether the replacement has matched PyTorch's kernel bit for bit."""

    @contextmanager
    def patch_kernel(self) -> Iterator[None]:
        _get_original_kernel()
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a kernel is replaced.
            library.impl("bernoulli_.float", self._fill_mask, "CPU", with_keyset=True)
        try:
            yield
        finally:
            library._destroy()  # There is no public API to unregister a kernel.
            self._draws.clear()

    def _fill_mask(self, keys: Any, mask: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
        original, key = _get_original_kernel(), (mask.shape, mask.stride(), mask.dtype, p)
        if generator is not None or mask.numel() < MIN_ELEMENT_COUNT or not 0 <= p <= 1:
            return original(keys, mask, p, generator=generator)
        if key not in self._verified:
            initial_state = torch.get_rng_state()
            actual = mask.clone() if self._fill_from_cache(mask, p) else None
            actual_state = torch.get_rng_state()
            torch.set_rng_state(initial_state)
            original(keys, mask, p)
            is_same_state = torch.equal(actual_state, torch.get_rng_state())
            self._verified[key] = actual is not None and is_same_state and torch.equal(actual, mask)
            return mask
        return mask if self._verified[key] and self._fill_from_cache(mask, p) else original(keys, mask, p)

    def _fill_from_cache(self, mask: Tensor, probability: float) -> bool:
        """Fill `mask` from cached samples. Return False if `mask` is not dense in memory or the cache is full."""
        in_memory = mask if mask.is_contiguous() else mask.permute(sorted(range(mask.ndim), key=mask.stride)[::-1])
        key = torch.get_rng_state().numpy().tobytes(), mask.numel()
        fits = key in self._draws or mask.numel() + sum(count for _, count in self._draws) <= MAX_CACHED_ELEMENT_COUNT
        if not (fits and in_memory.is_contiguous()):
            return False
        draw = self._draws[key] = self._draws.get(key) or _UniformDraw(mask.numel())
        in_memory.view(-1).copy_(draw.get_mask(probability))
        torch.set_rng_state(draw.final_state)
        return True


@cache
def _get_original_kernel() -> Callable[..., Tensor]:
    return torch.library.get_kernel("aten::bernoulli_.float", "CPU").call_boxed
