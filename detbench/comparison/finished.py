"""Groups finished runs into variants, by the settings in which they differ. It only reads them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from detbench.comparison.outcome import read_failure, read_success
from detbench.comparison.settings import Settings, comparable, differing_keys
from detbench.comparison.summary import Comparison, Run, Variant
from detbench.config.keys import KEYS
from detbench.config.load import convert_settings
from detbench.config.node import DERIVED, flatten
from detbench.errors import InputError
from detbench.yaml_text import read_yaml


class _FinishedRun(NamedTuple):
    run: Run
    settings: Settings
    derived: set[str]  # the keys that followed from the weights, the data or the machine


def group_runs(folders: Sequence[Path]) -> Comparison:
    """Compare the runs in these folders. The variants come in the order of their first runs."""
    finished = [_read_run(folder) for folder in folders]
    always_derived = set.intersection(*(x.derived for x in finished))
    differing = differing_keys([x.settings for x in finished])
    keys = [key for key in differing if key not in always_derived]

    runs_by_value: dict[str, dict[int, Run]] = {}
    for run, settings, _ in finished:
        by_seed = runs_by_value.setdefault(_describe(settings, keys), {})
        if run.seed in by_seed:
            raise InputError(
                f"{by_seed[run.seed].folder} and {run.folder} have the same settings and the same "
                f"SEED, {run.seed}. Leave one of them out."
            )
        by_seed[run.seed] = run
    variants = [Variant(value, sorted(runs.values())) for value, runs in runs_by_value.items()]
    return Comparison(keys, variants)


def _read_run(folder: Path) -> _FinishedRun:
    """Read a run's folder. Its config is not loaded, since that would import its plug-ins."""
    file = folder / "config.yml"
    tree = read_yaml(file) if file.is_file() else {}
    derived = tree.pop(DERIVED, None)
    if not isinstance(derived, dict):
        raise InputError(
            f"{folder} is not the folder of a run: it has no config.yml that detbench wrote. Give "
            "each run's OUTPUT_DIR. To train new runs, add --config, --vary and --output."
        )
    outcome = read_success(folder) or read_failure(folder)
    if outcome is None:
        raise InputError(
            f"The run in {folder} has no score for a final model. Run its training command again, "
            "with test data and without --skip-test; that goes on where it stopped."
        )
    defaults = {name: key.default for name, key in KEYS.items()}  # An older run lacks newer keys.
    written = dict(flatten(tree))
    known = [(name, text) for name, text in written.items() if name in KEYS]
    values = defaults | written | convert_settings(known, str(file))
    return _FinishedRun(Run(values["SEED"], folder, outcome), comparable(values), set(derived))


def _describe(settings: Settings, keys: list[str]) -> str:
    """Name a variant by its values of these keys, in their order."""
    values = [settings.get(key) for key in keys]
    texts = ["unset" if value in ("", None) else str(value) for value in values]
    return ", ".join(texts) or "all runs"
