"""Opens a config's training sets and test sets."""

from detbench.config.node import Config
from detbench.console import log
from detbench.data.dataset import Dataset, open_datasets
from detbench.errors import InputError


def build_datasets(cfg: Config, *, train: bool, test: bool) -> tuple[list[Dataset], list[Dataset]]:
    """Return the training sets and the test sets. A list that is not asked for is empty.

    Without `DATASETS.TEST`, the test sets are what `DATASETS.VAL_FRACTION` holds out.
    """
    node = cfg.DATASETS
    if train and not node.TRAIN:
        raise InputError("DATASETS.TRAIN is empty. Add DATASETS.TRAIN FILE.json, in COCO format.")
    holds_out = node.VAL_FRACTION > 0 and not node.TEST
    needs_training_files = train or (test and holds_out)
    whole_train_sets = _open(cfg, node.TRAIN) if needs_training_files else []
    test_sets = _open(cfg, node.TEST) if test else []

    train_sets = []
    for dataset in whole_train_sets:
        if holds_out:
            held_out = dataset.choose_fraction(node.VAL_FRACTION, node.SPLIT_SEED)
            if not held_out.all():  # Some image must be left to train on.
                log.info(
                    f"Holding out {held_out.sum()} of the {len(dataset)} images of {dataset.name}"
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


def _open(cfg: Config, specs: tuple[str, ...]) -> list[Dataset]:
    node = cfg.DATASETS
    return open_datasets(specs, crowds_as_objects=node.CROWDS_AS_OBJECTS, fields=node.OBJECT_FIELDS)
