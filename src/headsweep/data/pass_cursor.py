"""A cursor over repeated loader passes.

An epoch that `samples_per_epoch` limits starts at the batch after the previous epoch's last batch.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from headsweep.core.call_tracker import call_tracker
from headsweep.core.errors import InputError
from headsweep.core.hashing import derive_seed
from headsweep.state.rng import RngState, SharedGenerators, seed_global_generators


class PassCursor:
    """A cursor whose items depend only on `seed` and their index, so a resumed trial restores it by replay."""

    def __init__(
        self, start_pass: Callable[[], Iterable[Any]], listeners: list[Any], generators: SharedGenerators, seed: int
    ) -> None:
        """The argument `listeners` lists the datasets and samplers that have a `set_epoch` method."""
        self._items = _repeat_passes(start_pass)
        self._epoch_listeners, self._generators, self._seed = listeners, generators, seed
        self._generator_states: RngState = {}
        self.epoch_count = 0

    def iterate_epoch(self, batch_count: int) -> Iterator[Any]:
        for listener in self._epoch_listeners:
            listener.set_epoch(self.epoch_count)
        for index in range(batch_count):
            with self._generators.preserve_states(), self._generators.use_state(self._generator_states):
                seed_global_generators(derive_seed(self._seed, "pass", self.epoch_count, index))
                item = next(self._items)
            call_tracker.calls += 1
            yield item
        self.epoch_count += 1


def _repeat_passes(start_pass: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    while True:
        is_empty = True
        for item in start_pass():
            is_empty = False
            yield item
        if is_empty:
            raise InputError("data: a new pass over `loader` yielded no batch. Make the dataset re-iterable.")
