"""Assigns examples to train, dev and test, using predefined splits or a stratified group split."""

import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from headsweep import InputError
from headsweep.toolkit import derive_seed, hash_file
from headsweep_trainers import cells
from headsweep_trainers.probe.examples import Examples
from headsweep_trainers.probe.settings import Data

REGRESSION_STRATUM_COUNT = 5  # Regression targets are stratified by quantile.
MAX_CATEGORY_COUNT = 10
MAX_CATEGORY_COMBINATIONS = 100


@dataclass(frozen=True)
class SplitIndices:
    train: np.ndarray
    dev: np.ndarray
    test: np.ndarray
    dev_groups: list[Any]
    notes: list[str]


def split_examples(examples: Examples, targets: np.ndarray, classes: list[str] | None, data: Data) -> SplitIndices:
    split_labels = (
        np.full(len(targets), "train", "U5") if examples.split_labels is None else examples.split_labels.astype("U5")
    )
    if "train" not in split_labels:
        raise InputError(f"{data.path} has no train split.")
    duplicate_ids = _assign_duplicate_ids(examples, data.rules)
    groups = duplicate_ids if examples.groups is None else _encode_groups(examples.groups, split_labels)
    notes = list(examples.notes)
    if data.folds or "dev" not in split_labels:
        candidate_indices = np.flatnonzero(split_labels != "test")
        strata = targets
        if not classes:
            strata = pd.qcut(pd.Series(targets).rank(method="first"), REGRESSION_STRATUM_COUNT, False).to_numpy()
        _require_two_examples_per_class(targets[candidate_indices], classes)
        is_dev = _select_dev_examples(groups[candidate_indices], strata[candidate_indices], data)
        split_labels[candidate_indices] = np.where(is_dev, "dev", "train")

    def find_overlapping_examples(mask: np.ndarray) -> np.ndarray:
        return np.isin(groups, groups[mask]) | np.isin(duplicate_ids, duplicate_ids[mask])

    if (leaked := (split_labels == "train") & find_overlapping_examples(split_labels == "dev")).any():
        split_labels[leaked] = ""
        notes.append(f"{leaked.sum():,} train example(s) are excluded, because a duplicate or their group is in dev.")
    if overlap_count := ((split_labels == "test") & find_overlapping_examples(split_labels != "test")).sum():
        notes.append(
            f"{overlap_count:,} test example(s) have a duplicate or their group in train or dev, "
            "which biases the test score."
        )
    if untrained_classes := sorted(set(range(len(classes or ()))) - set(targets[split_labels == "train"].tolist())):
        raise InputError(f"{data.path}: the class {(classes or [])[untrained_classes[0]]} has no example to train on.")
    train, dev, test = (np.flatnonzero(split_labels == name) for name in ("train", "dev", "test"))
    names = [] if examples.groups is None else sorted(set(examples.groups.iloc[dev].astype(str)))
    return SplitIndices(train, dev, test, names, notes)


def _require_two_examples_per_class(targets: np.ndarray, classes: list[str] | None) -> None:
    if classes and (singletons := [classes[class_index] for class_index in np.flatnonzero(np.bincount(targets) == 1)]):
        raise InputError(
            f"data: the class {singletons[0]} has one example"
            f"{f' (as do {len(singletons) - 1:,} other classes)' * (len(singletons) > 1)}, "
            "but the train and dev splits each require one. Add examples, or remove the class."
        )


def _assign_duplicate_ids(examples: Examples, rules: int) -> np.ndarray:
    """Return an id for each example. Examples with identical inputs have the same id."""
    if examples.kind == "numbers":
        rows = examples.inputs
        are_duplicates = not _has_few_distinct_rows(rows) if rules > 1 else rows.shape[1] >= 16
        keys = [row.tobytes() for row in rows] if are_duplicates else list(range(len(rows)))
    elif examples.kind == "text":
        keys = examples.inputs
    else:
        sizes = pd.Series(map(os.path.getsize, examples.inputs))
        keys = [
            hash_file(x) if has_shared_size else x
            for x, has_shared_size in zip(examples.inputs, sizes.duplicated(False), strict=True)
        ]
    return pd.factorize(np.array(keys, object))[0]


def _has_few_distinct_rows(rows: np.ndarray) -> bool:
    """Return whether `rows` is low-cardinality categorical data, in which equal rows are not duplicate examples."""
    distinct = pd.DataFrame(rows).drop_duplicates()
    if len(distinct) > MAX_CATEGORY_COMBINATIONS or len(rows) < 2 * len(distinct):
        return False
    return len(distinct) <= MAX_CATEGORY_COUNT or distinct.nunique().max() <= len(distinct) / 2


def _encode_groups(names: pd.Series, split_labels: np.ndarray) -> np.ndarray:
    cells.reject_invalid_cells(names, (names.isna() | names.eq("")) & (split_labels != "test"), "")
    return pd.factorize(names.fillna("").astype(str).str.casefold())[0]


def _select_dev_examples(groups: np.ndarray, strata: np.ndarray, data: Data) -> np.ndarray:
    """Return a boolean mask of the dev examples, with each of `groups` entirely in train or entirely in dev.

    A group that spans several `strata` is assigned to the smallest one. Each stratum keeps at least one train group.
    """
    sizes = np.bincount(strata)
    rarest = pd.DataFrame({"size": sizes[strata], "stratum": strata}, groups).sort_values("size", kind="stable")
    stratum_by_group, groups_by_stratum = rarest["stratum"].groupby(level=0).first(), defaultdict(list)
    for group in np.random.default_rng(derive_seed(data.split_seed, "probe")).permutation(stratum_by_group.index):
        groups_by_stratum[stratum_by_group[group]].append(group)
    if len(stratum_by_group) < (data.folds or 2):
        raise InputError(
            f"{data.path} has {len(stratum_by_group)} group(s), too few "
            f"to hold out {'each fold' if data.folds else 'one'}."
        )
    # If no stratum has more than one group, all groups form a single stratum.
    strata_of_groups = [members for _, members in sorted(groups_by_stratum.items()) if len(members) > 1]
    strata_of_groups = strata_of_groups or [stratum_by_group.index.tolist()]
    if data.folds:
        ordered_groups = [group for members in strata_of_groups for group in members]
        dev_groups = ordered_groups[data.dev_fold :: data.folds]
    else:
        dev_groups = []
        for members in strata_of_groups:
            dev_count = min(max(round(len(members) * data.dev_fraction), 1), len(members) - 1)
            dev_groups += members[:dev_count]
    return np.isin(groups, dev_groups)
