"""Sliding windows over a series. A window never spans an episode boundary, a time gap or a missing value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headsweep import InputError, hold_out
from headsweep.toolkit import RawInputs
from headsweep_trainers.regressor.series import Series
from headsweep_trainers.regressor.settings import Data

Span = tuple[int, int]


class Windows:
    """A dataset of windows, indexed by the step t or by a tensor of steps."""

    def __init__(self, series: Series, data: Data) -> None:
        self._series, self._data = series, data
        self._is_missing = np.any([np.isnan(column).any(1) for column in series.columns.values()], axis=0)
        for name, column in series.columns.items():
            column = column[~self._is_missing]
            rounding = np.abs(column - column.astype(np.float32)).max(0, initial=0)
            step = np.abs(np.diff(column, axis=0)).sum(0) / max(len(column), 1)
            if ((step > 0) & (rounding > 0.05 * step)).any():
                raise InputError(
                    f"{data.path}: the differences in {name} are below float32 precision. Subtract an offset."
                )
        # A target that is also an observation starts one step later, so that the input does not leak its first value.
        shifts = [int(name in series.observation_columns) for name in series.target_columns]
        shift_by_target = zip(series.target_columns, shifts, strict=True)
        targets = [np.roll(series.columns[name], -shift, 0) for name, shift in shift_by_target]
        observations = [series.columns[name] for name in series.observation_columns]
        self._observations = torch.tensor(np.hstack(observations)).float()
        self._targets = torch.tensor(np.hstack(targets or [np.empty((len(self._is_missing), 0))])).float()
        self._lookahead = data.horizon + max(shifts) if shifts else 1
        self._window_length = data.history - 1 + self._lookahead
        self._history_offsets, self._target_offsets = torch.arange(1 - data.history, 1), torch.arange(data.horizon)
        self.observation_dim, self.target_dim = self._observations.shape[1], self._targets.shape[1]

    def __getitem__(self, step: Any) -> dict[str, Tensor]:
        step = torch.as_tensor(step)[..., None]
        return {
            "observations": self._observations[step + self._history_offsets],
            "targets": self._targets[step + self._target_offsets],
        }

    @property
    def episode_spans(self) -> list[Span]:
        return list(zip([0, *self._series.episode_ends[:-1]], self._series.episode_ends, strict=True))

    def describe_exclusions(self) -> list[str]:
        missing_row_count, gap_count = int(self._is_missing.sum()), len(self._series.gap_indices)
        exclusions = [f"{missing_row_count:,} row(s) with a missing value"] * (missing_row_count > 0)
        exclusions += [f"{gap_count:,} gap(s) in time longer than data.max_gap times the median step"] * (gap_count > 0)
        short_episode_count = int((np.diff(self._series.episode_ends, prepend=0) < self._window_length).sum())
        exclusions += [f"{short_episode_count:,} episode(s) of under {self._window_length} steps"] * (
            short_episode_count > 0
        )
        return [f"Windows exclude {' and '.join(exclusions)}."] if exclusions else []

    def find_window_steps(self, spans: Sequence[Span], split_name: str) -> list[int]:
        # A contiguous segment starts after a gap or a missing value. A row with a missing value is in no segment.
        is_included, starts = np.zeros((2, len(self._is_missing)), bool)
        for start, end in spans:
            is_included[start:end], starts[start : start + 1] = True, True
        is_included &= ~self._is_missing
        starts[list(self._series.gap_indices)] = True
        starts[1:] |= ~is_included[:-1]
        rows = np.arange(len(is_included))
        # `lengths` holds the length of each row's segment up to and including that row.
        lengths = is_included * (rows + 1 - np.maximum.accumulate(rows * starts))
        window_length = self._window_length
        if lengths.max() < window_length:
            raise InputError(
                f"{self._data.path}: the {split_name} data has no complete window. A window needs {window_length} "
                f"steps, but the longest contiguous segment has {lengths.max()}. "
                "Lower data.history or data.horizon, or change data.dev_fraction. "
                + "".join(self.describe_exclusions())
            )
        return (np.flatnonzero(lengths >= window_length) + 1 - self._lookahead).tolist()

    def build_history_inputs(self) -> RawInputs:
        """Return each window's observations, with the columns `episode` and `step` (zero-based in the episode)."""
        steps, series = np.array(self.find_window_steps(self.episode_spans, "input")), self._series
        episodes = np.searchsorted(series.episode_ends, steps, "right")
        columns = {
            "episode": [series.episode_names[n] for n in episodes],
            "step": steps - np.r_[0, series.episode_ends][episodes],
        }
        return RawInputs(self._observations[torch.from_numpy(steps)[:, None] + self._history_offsets], columns)

    def split_steps(self) -> tuple[list[int], list[int], list[Any]]:
        """Return train steps, dev steps and dev episodes. A single episode is split by time, with no overlap."""
        episodes, total = self._series.episode_names, int(self._series.episode_ends[-1])
        if len(episodes) == 1:
            split_step = round(total * (1 - self._data.dev_fraction))
            return (
                self.find_window_steps([(0, split_step)], "train"),
                self.find_window_steps([(split_step, total)], "dev"),
                [f"steps {split_step} to {total - 1}"],
            )
        dev_episodes = hold_out(episodes, self._data)
        spans = dict(zip(episodes, self.episode_spans, strict=True))
        dev = [spans.pop(episode) for episode in dev_episodes]
        return self.find_window_steps(list(spans.values()), "train"), self.find_window_steps(dev, "dev"), dev_episodes

    def resolve_anchors(self) -> list[int]:
        """Return, for each target dimension, the observation dimension that it is relative to."""
        series, anchors = self._series, self._data.anchors
        if anchors is None:
            observed, targeted = (
                [(name, dim) for name in names for dim in range(series.columns[name].shape[1])]
                for names in (series.observation_columns, series.target_columns)
            )
            anchors = [
                observed.index(key) if key in observed else target_index for target_index, key in enumerate(targeted)
            ]
        if len(anchors) != self.target_dim or max(anchors) >= self.observation_dim:
            raise InputError(
                f"data.anchors: `relative` needs an observation dimension (0 to {self.observation_dim - 1}) "
                f"for each of the {self.target_dim} target dimensions. Set data.anchors to a list of these indices."
            )
        return anchors
