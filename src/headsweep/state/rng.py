"""RNG state, derived from the sweep's seed so that results do not depend on packing or on interruptions."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headsweep.core.hashing import derive_seed
from headsweep.core.serialization import to_builtin

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

RngState = dict[int, Any]
"""The states of the shared generators for one trial or data loader, by generator index."""


TorchRngState = list[bytes]
"""The state of PyTorch's CPU generator, then that of the current GPU's generator if CUDA is initialized."""


def _list_torch_generators() -> list[torch.Generator]:
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def seed_torch_generators(seed: int) -> None:
    for source in _list_torch_generators():
        source.manual_seed(seed)


def get_torch_rng_state() -> TorchRngState:
    return list(map(get_generator_state, _list_torch_generators()))


def set_torch_rng_state(states: TorchRngState) -> None:
    for source, state in zip(_list_torch_generators(), states, strict=False):
        set_generator_state(source, state)


def seed_global_generators(seed: int) -> None:
    seed_torch_generators(seed)
    np.random.seed(seed)
    random.seed(seed)


def get_global_rng_state() -> tuple[Any, ...]:
    """Return the states of PyTorch's, NumPy's and Python's global generators, in a form that supports `==`."""
    name, key, *rest = np.random.get_state()
    return get_torch_rng_state(), (name, key.tobytes(), *rest), random.getstate()


def set_global_rng_state(state: tuple[Any, ...]) -> None:
    torch_state, (name, key, position, has_gauss, gauss), python_state = state
    set_torch_rng_state(torch_state)
    np.random.set_state((name, np.frombuffer(key, np.uint32), position, has_gauss, gauss))
    random.setstate(python_state)


@contextmanager
def preserve_global_rng_state() -> Iterator[None]:
    """Restore the global generators on exit, so that the block does not change the calling process's RNG state."""
    previous_state = get_global_rng_state()
    try:
        yield
    finally:
        set_global_rng_state(previous_state)


def get_generator_state(source: Any) -> Any:
    """Return the state of `source`, an instance of one of `GENERATOR_TYPES`, as plain values."""
    if isinstance(source, torch.Generator):
        return source.get_state().numpy().tobytes()
    if isinstance(source, random.Random):
        return source.getstate()
    return to_builtin(
        source.bit_generator.state if isinstance(source, np.random.Generator) else source.get_state(False)
    )


def set_generator_state(source: Any, state: Any) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(source, random.Random):
        source.setstate(state)
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    else:
        source.set_state(state)


class SharedGenerators:
    """The generators that all trials reference: those in the datasets and at the top level of the user's modules.

    Each trial, and each pack's data loader, has an independent state of these generators.
    """

    def __init__(self, sources: Sequence[Any]) -> None:
        self._sources = sources
        self.initial_states = [get_generator_state(source) for source in sources]

    def get_states(self) -> tuple[Any, list[Any]]:
        """Return the states of the global and the shared generators. Any use of a generator changes the result."""
        return get_global_rng_state(), [get_generator_state(source) for source in self._sources]

    def set_states(self, states: tuple[Any, list[Any]]) -> None:
        set_global_rng_state(states[0])
        for source, state in zip(self._sources, states[1], strict=True):
            set_generator_state(source, state)

    @contextmanager
    def preserve_states(self) -> Iterator[None]:
        """Restore the states of the shared and the global generators after the block."""
        states = self.get_states()
        try:
            yield
        finally:
            self.set_states(states)

    @contextmanager
    def use_state(self, rng_state: RngState) -> Iterator[None]:
        """Set the shared generators from `rng_state` on entry, and save their states to it on exit.

        An empty `rng_state` selects `initial_states`, the states after `split`.
        """
        for index, source in enumerate(self._sources):
            set_generator_state(source, rng_state.get(index, self.initial_states[index]))
        try:
            yield
        finally:
            rng_state.update(enumerate(map(get_generator_state, self._sources)))


def generator(*values: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*values))


def derive_weights_seed(seed: int, replicate: int) -> int:
    """Return a seed that all configurations share, which reduces the variance of comparisons between them."""
    return derive_seed(seed, "weights", replicate)


def compute_epoch_order(size: int, seed: int, epoch: int, max_count: int | None) -> Tensor:
    return torch.randperm(size, generator=generator(seed, "order", epoch))[:max_count]
