"""A CUDA graph that runs independent functions as parallel branches, each with a separate random number generator."""

import gc
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

STREAM_COUNT = 8
_HAS_GENERATOR_LIMIT = "num_rng_states" in inspect.signature(torch.cuda.CUDAGraph.__new__).parameters
"""Whether `CUDAGraph` takes `num_rng_states`. If not, each generator needs a `register_generator_state` call."""

warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")

type Branch = Callable[[], None]


class BranchGraph:
    def __init__(self, branch_count: int, device: torch.device) -> None:
        options: dict[str, Any] = {"num_rng_states": branch_count + 1} if _HAS_GENERATOR_LIMIT else {}
        self._graph = torch.cuda.CUDAGraph(**options)
        self._default_generator = torch.cuda.default_generators[device.index]
        self._generators = [torch.Generator(device) for _ in range(branch_count)]
        self._offsets = [0] * branch_count
        """The number of random values that each branch consumes."""

    def run_branches_eagerly(self, branches: dict[int, Branch], seeds: Sequence[int]) -> None:
        """Run `branches` without a capture. Raise on a host synchronization, which would make a capture fail."""
        self._seed_generators(seeds)
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._run_branches(branches)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
        for index in branches:
            self._offsets[index] = self._generators[index].get_offset()

    def capture_branches(self, branches: dict[int, Branch]) -> None:
        """Record the kernels of `branches`, which must have run eagerly, without executing them."""
        for generator, offset in zip(self._generators, self._offsets, strict=True):
            if offset and not _HAS_GENERATOR_LIMIT:
                self._graph.register_generator_state(generator)
        # A failed capture leaves the current generator unusable, so the capture uses a temporary generator.
        with (
            _disable_garbage_collection(),
            torch.cuda.stream(torch.cuda.current_stream()),
            self._use_generator(self._default_generator.clone_state()),
            torch.cuda.graph(self._graph, capture_error_mode="thread_local"),
        ):
            self._run_branches(branches)

    def replay_branches(self, seeds: Sequence[int]) -> None:
        self._seed_generators(seeds)
        self._graph.replay()

    def advance_rng_state(self, index: int) -> None:
        """Set the default generator's offset to the number of random values that the branch at `index` consumes."""
        self._default_generator.set_offset(self._offsets[index])

    def _seed_generators(self, seeds: Sequence[int]) -> None:
        for generator, seed in zip(self._generators, seeds, strict=True):
            generator.manual_seed(seed)

    def _run_branches(self, branches: dict[int, Branch]) -> None:
        main = torch.cuda.current_stream()
        streams = {index: _get_stream(index % STREAM_COUNT) for index in branches}
        for stream in set(streams.values()):
            stream.wait_stream(main)
        try:
            for index, branch in branches.items():
                with torch.cuda.stream(streams[index]), self._use_generator(self._generators[index]):
                    branch()
        finally:
            for stream in set(streams.values()):
                main.wait_stream(stream)

    @contextmanager
    def _use_generator(self, generator: torch.Generator) -> Iterator[None]:
        previous = self._default_generator.graphsafe_get_state()
        self._default_generator.graphsafe_set_state(generator)
        try:
            yield
        finally:
            self._default_generator.graphsafe_set_state(previous)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Defer the destruction of earlier graphs, which synchronizes a stream and would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _get_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream()
