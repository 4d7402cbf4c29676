"""The run's best score so far, and whether it was reached on the same test data."""

from pathlib import Path
from typing import NamedTuple

from detbench import distributed
from detbench.config.node import Config
from detbench.data.dataset import Dataset
from detbench.data.fingerprint import fingerprint
from detbench.data.sources.build import build_datasets
from detbench.errors import InputError
from detbench.runs.checkpoint import BEST, Checkpoint, read_checkpoint


class BestScore(NamedTuple):
    score: float
    iteration: int
    test_data: str  # the fingerprint of the test sets that it is for
    # The iteration of a `model_best.pth` that is there, but was scored on other data.
    outdated_iteration: int | None = None

    @staticmethod
    def none_yet(test_data: str, outdated_iteration: int | None = None) -> "BestScore":
        return BestScore(-1, 0, test_data, outdated_iteration)


def best_score_so_far(cfg: Config, test_sets: list[Dataset]) -> BestScore:
    """Return the score that a checkpoint must beat to become the best. Call on all ranks."""
    best = BestScore.none_yet("")
    if distributed.rank() == 0 and test_sets:
        best = _read_best_score(cfg, fingerprint(test_sets))
    return distributed.gather(best)[0]


def _read_best_score(cfg: Config, test_data: str) -> BestScore:
    try:
        checkpoint = read_checkpoint(Path(cfg.OUTPUT_DIR) / BEST)
    except InputError:
        return BestScore.none_yet(test_data)
    if "score" not in checkpoint.content or _test_data_of(checkpoint) not in (test_data, None):
        return BestScore.none_yet(test_data, outdated_iteration=checkpoint.iteration)
    return BestScore(float(checkpoint.content["score"]), checkpoint.iteration, test_data)


def _test_data_of(best: Checkpoint) -> str | None:
    """Return the fingerprint of the data that a checkpoint was scored on, or None if unknown.

    Release 0.1.0 stored only the paths. If they lead nowhere now, the data has probably moved.
    """
    if "test_data" in best.content:
        return best.content["test_data"]
    try:
        stored = best.config
        assert stored is not None  # Only our checkpoints have a score.
        _, test_sets = build_datasets(stored, train=False, test=True)
    except InputError:
        return None
    return fingerprint(test_sets)
