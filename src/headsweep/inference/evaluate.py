"""`headsweep evaluate`: scores a checkpoint on any data."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from headsweep.core.console import Terminal
from headsweep.core.errors import InputError
from headsweep.core.user_code import trainer_code
from headsweep.data import loading
from headsweep.data.splits import get_dataset_size
from headsweep.feature_cache.cache_key import is_dataset_nondeterministic
from headsweep.inference.checkpoint_loader import LoadedCheckpoint
from headsweep.inference.row_independence import verify_column_order, verify_row_independence
from headsweep.state.clone import get_methods
from headsweep.trainer import kept
from headsweep.trainer.base import Split, Trainer, is_overridden
from headsweep.training import scoring


def evaluate_checkpoint(
    loaded: LoadedCheckpoint, data: str, split: str | None, changes: Mapping[str, Any], terminal: Terminal
) -> list[dict[str, Any]]:
    checkpoint, params = loaded.checkpoint, loaded.params
    loaded.verify_score(data)
    with loaded.open_trainer(data, changes) as trainer, trainer_code("Scoring"):
        splits, is_default, has_examples = None, split is None, is_overridden(trainer, "examples")
        if not has_examples:
            splits = loading.open_split(trainer)
        elif split is None:
            with suppress(InputError):  # For example, a single scene can be scored but not split.
                splits = loading.open_split(trainer)
        if split is None:
            split = "dev" if splits and loaded.is_training_data(trainer, splits) else "all"
            if split == "dev" and checkpoint["headsweep"].get("refit"):
                split = "test" if splits and splits.test is not None else "all"  # A refit has trained on dev.
        if splits and loaded.needs_verification and not has_examples:
            _verify_encoding(loaded, trainer, splits, is_default and split == "all", changes, terminal)
        dataset = splits.part(split) if splits and not has_examples else get_methods(trainer).examples(split)
        kept.restore_kept_values(trainer, checkpoint)  # `split` has overwritten the numeric attributes.
        model, size = get_methods(trainer).restore(checkpoint, params), get_dataset_size(dataset)
        terminal.say(f"Scoring the split '{split}'{f': {size:,} examples' if size else ''}.")
        with terminal.bar() as update_progress:
            rows = scoring.score_dataset(
                trainer, model, params, dataset, lambda count: update_progress(count, size, f"{count:,} examples")
            )
        return get_methods(trainer).breakdown(rows, params)


def _verify_encoding(
    loaded: LoadedCheckpoint, trainer: Trainer, split: Split, scores_all: bool, changes: Any, terminal: Terminal
) -> None:
    """Raise InputError if `split` holds new data that `trainer` encodes differently from the original dev data."""
    if loaded.is_training_data(trainer, split):
        return
    is_indexed = not any(isinstance(part, IterableDataset) for part in (split.train, split.dev))
    if (
        scores_all
        and is_indexed
        and is_dataset_nondeterministic(trainer, split.train)
        and not is_dataset_nondeterministic(trainer, split.dev)
    ):
        raise InputError("`split` augments train data at random. Pass --split dev, or add `examples` to the trainer.")
    open_trainer = partial(loaded.open_trainer, changes=changes)
    verify_column_order(trainer, split, Path(loaded.trainer.data.path), open_trainer)
    if not verify_row_independence(trainer, split, open_trainer) and not is_overridden(trainer, "restore"):
        terminal.say("--data is not the training data. Label mappings and statistics in `split` must use self.keep().")
    loaded.require_same_model(trainer, split)
