"""Distributes a trainer's frozen stage over a cluster's workers, or over this machine's GPUs."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from headsweep.config.schema import Sweep
from headsweep.core.console import Terminal
from headsweep.core.errors import InputError
from headsweep.data import loading
from headsweep.feature_cache.population import ChunkFunction, FeatureCacheContext, StageReached, use_cache_context
from headsweep.runtime.environment import is_cluster_mode
from headsweep.source.trainer_source import TrainerSource


def build_feature_cache_context(sweep: Sweep, source: TrainerSource) -> FeatureCacheContext:
    """Build the driver's feature cache context. With at most one local GPU, the driver computes the features itself."""

    def map_chunks(key: str, chunks: list[int]) -> Iterable[Any]:
        from headsweep.runtime.parallel_map import map_batches  # `parallel_map` imports Ray.

        return map_batches(partial(_find_stage_task, source, sweep.data, key), chunks, Terminal().say)

    is_distributed = is_cluster_mode() or (sweep.resources.gpus_per_worker != 0 and torch.cuda.device_count() > 1)
    return FeatureCacheContext(sweep.storage, is_cluster_mode(), map_chunks if is_distributed else None)


def _find_stage_task(source: TrainerSource, data: dict[str, Any], key: str) -> ChunkFunction:
    """Run `split` on a worker until it reaches the frozen stage with `key`, and return that stage's task."""
    try:
        with use_cache_context(FeatureCacheContext(requested_key=key)):
            loading.open_data(loading.load_class(source), data)
    except StageReached as reached:
        return reached.args[0]
    raise InputError("trainer: the frozen stage has different examples or weights on a worker and the head node.")
