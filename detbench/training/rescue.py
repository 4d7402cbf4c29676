"""Saves the steps since the last checkpoint when an error ends a run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from detbench.errors import RunFailed
from detbench.runs.checkpointer import Checkpointer
from detbench.training.run import TrainingRun


@contextmanager
def saved_on_failure(run: TrainingRun, checkpointer: Checkpointer) -> Iterator[None]:
    """Save the last whole step if the block raises, and add a note on that to the error.

    All ranks hold the same weights, so the one that meets the error saves by itself. The others
    may be waiting in the next step, where they cannot be reached.
    """
    try:
        yield
    except RunFailed:
        raise  # These weights are ruined, and the last good checkpoint stays.
    except Exception as error:
        iteration = run.start_iteration + run.step.count
        is_unsaved = run.step.count > 0 and iteration != checkpointer.saved_iteration
        if is_unsaved and not run.step.is_updating:
            with suppress(Exception):  # The first error says more: often the disk or the device.
                path = checkpointer.save_alone(iteration)
                error.add_note(f"Step {iteration} is saved in {path}; the same command resumes.")
        raise
