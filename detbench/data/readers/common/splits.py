"""Tells training, validation and test data apart by the names of folders and files."""

import re
from collections.abc import Iterable
from functools import lru_cache

TRAIN = "train"
VAL = "val"
TEST = "test"
SPLITS = (TRAIN, VAL, TEST)
OTHER = "other"  # the images that an export with splits puts into none

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "eval"), VAL),
    **dict.fromkeys(("test", "testing", "testset"), TEST),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@lru_cache(maxsize=4096)
def split_of_name(name: str) -> str | None:
    """Return the one split that a name such as `instances_val2017` speaks of."""
    splits = {_SPLIT_OF_WORD.get(word.lower()) for word in _WORD.findall(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def split_of_path(parts: Iterable[str]) -> str | None:
    """Return the split of the last part that names one."""
    return next(filter(None, map(split_of_name, reversed(list(parts)))), None)


def is_split_folder(name: str) -> bool:
    """Tell `train` and `val2017` from a data set of its own, such as `pets_train`."""
    return split_of_name(name) is not None and name.rstrip("0123456789").isalpha()
