"""Keeps `compared.json` in each run's folder: what the run was started with, and how it ended."""

import os

from detbench import outputs
from detbench.comparison.outcome import Outcome
from detbench.comparison.plan import PlannedRun
from detbench.comparison.settings import differing_keys
from detbench.errors import InputError, some
from detbench.files import read_json
from detbench.runs.folder import run_files

RECORD = "compared.json"


def write_record(run: PlannedRun, outcome: Outcome | None) -> None:
    """Note a run's settings before it starts, and its outcome too once it has ended."""
    content = {
        "detbench": "compared run",
        "settings": run.settings,
        "outcome": outcome._asdict() if outcome else None,
    }
    outputs.write_json(run.folder / RECORD, content, indent=2)


def recorded_outcome(run: PlannedRun) -> Outcome | None:
    """Return how a run ended, or None if it has not. Refuse a folder that holds another run."""
    file = run.folder / RECORD
    record = read_json(file, "record") if file.is_file() else {}
    outcome = record.get("outcome")
    has_begun = any(os.path.lexists(path) for path in run_files(run.folder))
    if not outcome and not has_begun:
        return None
    if not record:
        raise InputError(
            f"{run.folder} holds a run that no comparison started. Move it away, or choose "
            "another --output."
        )
    stored = record["settings"]
    changes = [
        f"{key} {stored.get(key, 'unset')} -> {run.settings.get(key, 'unset')}"
        for key in differing_keys([stored, run.settings])
    ]
    if changes:
        raise InputError(
            f"{run.folder} holds a run with other settings: {some(changes)}. Use the earlier "
            "settings, or choose another --output."
        )
    return Outcome(**outcome) if outcome else None
