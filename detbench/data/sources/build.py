"""Opens a config's training sets and test sets."""

from collections.abc import Iterable
from functools import cache

from detbench.config.node import Config
from detbench.console import log
from detbench.data.dataset import Dataset, open_parts
from detbench.data.readers.common.splits import OTHER
from detbench.data.sources.catalog import Location, is_missing_builtin, locate
from detbench.data.sources.splits import find_splits, for_testing, for_training, for_validation
from detbench.errors import InputError


def build_datasets(cfg: Config, *, train: bool, test: bool) -> tuple[list[Dataset], list[Dataset]]:
    """Return the training sets and the test sets. A list that is not asked for is empty.

    Without `DATASETS.TEST`, a training set brings its own validation split. If it has none,
    `DATASETS.VAL_FRACTION` holds one out.
    """
    node = cfg.DATASETS
    if train and not node.TRAIN:
        raise InputError("DATASETS.TRAIN is empty. Add DATASETS.TRAIN and your data's path.")

    @cache
    def parts_of(spec: str) -> list[Location]:
        return find_splits(locate(spec))

    training: list[tuple[Location, bool]] = []  # each with whether some of it is held out
    testing = [part for spec in node.TEST if test for part in for_testing(parts_of(spec))]
    for spec in node.TRAIN if train or (test and not node.TEST) else ():
        if not (train or node.VAL_FRACTION) and is_missing_builtin(spec):
            continue
        validation = [] if node.TEST else for_validation(parts_of(spec))
        holds_out = node.VAL_FRACTION > 0 and not (node.TEST or validation)
        if train:
            _log_splits(spec, parts_of(spec), validation)
        if train or holds_out:
            training += [(part, holds_out) for part in for_training(parts_of(spec))]
        if test:
            testing += validation

    whole_train_sets = _open(cfg, (part for part, _ in training))
    test_sets = _open(cfg, testing)
    train_sets = []
    for dataset, (_, holds_out) in zip(whole_train_sets, training, strict=True):
        if holds_out:
            held_out = dataset.choose_fraction(node.VAL_FRACTION, node.SPLIT_SEED)
            if not held_out.all():  # Some image must be left to train on.
                log.info(
                    f"Holding out {held_out.sum()} of the {len(dataset)} images of {dataset.name}",
                    extra={"brief": True},
                )
                if test:
                    test_sets.append(dataset.subset(held_out, suffix="_held_out"))
                dataset = dataset.subset(~held_out)
        if node.TRAIN_FRACTION < 1:
            # Another seed than the hold-out's, so that the two choices are independent.
            chosen = dataset.choose_fraction(node.TRAIN_FRACTION, ("part", node.SPLIT_SEED))
            dataset = dataset.subset(chosen)
        if train:
            train_sets.append(dataset)
    return train_sets, test_sets


def _log_splits(spec: str, parts: list[Location], validation: list[Location]) -> None:
    if validation:
        log.info(
            f"{spec}: training on its train split, and scoring its {validation[0].split} split",
            extra={"brief": True},
        )
    if any(part.split == OTHER for part in parts):
        log.warning(f"{spec} has labels that are in none of its splits. They are not used.")


def _open(cfg: Config, parts: Iterable[Location]) -> list[Dataset]:
    node = cfg.DATASETS
    return open_parts(
        list(parts),
        crowds_as_objects=node.CROWDS_AS_OBJECTS,
        fields=node.OBJECT_FIELDS,
        skip_missing=node.SKIP_MISSING,
    )
