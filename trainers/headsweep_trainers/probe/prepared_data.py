"""The probe's data after reading, splitting and feature extraction."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor
from torch.utils.data import TensorDataset

from headsweep.toolkit import LocalFolder, cache_folder, digest, generator
from headsweep_trainers.arrays import compute_mean_and_std
from headsweep_trainers.probe import scores
from headsweep_trainers.probe.examples import Examples
from headsweep_trainers.probe.features import Features
from headsweep_trainers.probe.head import select_output_names

TRAIN_SAMPLE_SIZE = 20_000  # The maximum number of train examples for feature statistics and the linear baseline.


class PreparedData:
    """The data that all trials share. `targets` holds class indices or standardised regression targets."""

    def __init__(
        self, examples: Examples, features: Features, targets: Tensor, train_indices: np.ndarray, class_count: int
    ) -> None:
        self.examples, self.features, self.targets, self._class_count = examples, features, targets, class_count
        permutation = torch.randperm(len(train_indices), generator=generator("probe"))
        self._sample_indices = torch.from_numpy(train_indices)[permutation[:TRAIN_SAMPLE_SIZE]]
        self.class_sizes = targets[train_indices].bincount(minlength=class_count) if class_count else None
        self.get_output_names = cache(
            lambda layer, pooling: select_output_names(features.widths, examples.kind, layer, pooling)
        )
        self.get_mean_and_std = cache(self._compute_mean_and_std)
        self._baseline_weights: Tensor | None = None

    def build_dataset(self, rows: np.ndarray) -> TensorDataset:
        """Return a dataset of (row index, target) for `rows`. `ProbeTrainer.prepare` reads features by row index."""
        return TensorDataset(torch.from_numpy(rows), self.targets[rows])

    def fit_baseline(self) -> None:
        """Fit the linear baseline on the default layer and pooling. The fitted weights are cached on disk."""
        x, y = self._standardise_features(self._sample_indices), self.targets[self._sample_indices]
        cache_directory = LocalFolder(str(cache_folder("baselines")))
        key = digest(self.features.cache_key, self._sample_indices.tolist(), y.tolist())
        if not (serialized_weights := cache_directory.read(key)):
            serialized_weights = save({"weights": scores.fit_linear_model(x, y, self._class_count)})
            cache_directory.write(key, serialized_weights)
        self._baseline_weights = load(serialized_weights)["weights"]

    def predict_baseline(self, rows: Tensor) -> Tensor | None:
        if self._baseline_weights is None:
            return None
        return F.pad(self._standardise_features(rows), (0, 1), value=1) @ self._baseline_weights

    def _standardise_features(self, rows: Tensor) -> Tensor:
        mean, std = self.get_mean_and_std(output_names := self.get_output_names(-1, "auto"))
        return (self.features.gather_rows(output_names, rows) - mean) / std

    def _compute_mean_and_std(self, output_names: tuple[str, ...]) -> tuple[Tensor, Tensor]:
        mean, std = compute_mean_and_std(self.features.gather_rows(output_names, self._sample_indices))
        return mean.float(), std.float()
