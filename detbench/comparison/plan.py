"""Lists the runs of a comparison, and checks their input before any of them starts."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from detbench.assembly.api import build_model
from detbench.assembly.device import device_for
from detbench.assembly.model import read_starting_weights
from detbench.assembly.resolve import follow_weights, resolve
from detbench.comparison.settings import Settings, comparable
from detbench.config.batch_size import check_batch_size
from detbench.config.keys import KEYS
from detbench.config.load import load_config
from detbench.config.node import Config
from detbench.console import log
from detbench.data.sources.build import build_datasets
from detbench.errors import InputError, shortened
from detbench.terminal import one_line

_MAX_NAME_LENGTH = 40  # characters of a value in its folder's name
_HASH_LENGTH = 8
_FIXED_KEYS = {
    "SEED": "--seeds N does that.",
    "OUTPUT_DIR": "Each run gets a folder under --output.",
    "PLUGINS": "List all the plug-ins as an override, and vary the key that chooses among them.",
}


@dataclass(frozen=True)
class Request:
    """What the command line asks for."""

    config: str
    overrides: list[str]
    keys: list[str]  # Each takes the variant's value.
    values: list[str]
    seeds: int
    ranks: int  # of each run
    output: Path

    def overrides_for(self, value: str) -> list[str]:
        return [*self.overrides, *(f"{key}={value}" for key in self.keys)]

    def load(self, value: str) -> Config:
        return load_config(self.config, self.overrides_for(value))


class PlannedRun(NamedTuple):
    value: str
    seed: int
    folder: Path
    settings: Settings


def plan_runs(request: Request) -> list[PlannedRun]:
    """List the runs seed by seed, so that a comparison that is cut short is still balanced."""
    first_seed = load_config(request.config, request.overrides).SEED
    seeds = range(first_seed, first_seed + request.seeds)
    _check_request(request, last_seed=seeds[-1])
    settings = _settings_by_value(request)
    runs = []
    for seed in seeds:
        for value in request.values:
            folder = request.output / _folder_name(request.keys, value) / f"seed_{seed}"
            runs.append(PlannedRun(value, seed, folder, settings[value]))
    return runs


def settings_of(request: Request, value: str) -> Settings:
    """Return all that must stay the same for a variant's runs to belong together."""
    return comparable(request.load(value).chosen() | {"--nproc": request.ranks})


def check_variant(request: Request, value: str) -> None:
    """Refuse a variant whose config, device, data, weights or model training would refuse."""
    with _naming_the_variant(request, value), _log_muted():
        cfg = resolve(request.load(value))
        check_batch_size(cfg, request.ranks)
        device_for(cfg, ranks=request.ranks)
        _, test_sets = build_datasets(cfg, train=True, test=True)
        if not test_sets:
            raise InputError(
                "There is no data to score the runs on. Add DATASETS.TEST, or "
                "DATASETS.VAL_FRACTION 0.2."
            )
        if cfg.MODEL.WEIGHT:
            cfg = follow_weights(cfg, read_starting_weights(cfg, cfg.MODEL.WEIGHT))
        build_model(cfg)


def _check_request(request: Request, *, last_seed: int) -> None:
    for key in request.keys:
        if key in _FIXED_KEYS:
            raise InputError(f"--vary cannot change {key}. {_FIXED_KEYS[key]}")
        if "=" in key:
            raise InputError(f"Write --vary KEY VALUE VALUE, with spaces, and not {key}.")
    for value in request.values:
        if value.partition("=")[0] in KEYS:
            raise InputError(
                f"{value} is among the values of --vary, but is a key. Put the overrides after "
                "--seeds N or --output DIR."
            )
    if "OUTPUT_DIR" in load_config(None, request.overrides).given:
        raise InputError(f"Remove the override OUTPUT_DIR. {_FIXED_KEYS['OUTPUT_DIR']}")
    if problem := KEYS["SEED"].problem(last_seed):
        raise InputError(f"The last run's SEED would be {last_seed}, but {problem}")


def _settings_by_value(request: Request) -> dict[str, Settings]:
    value_by_meaning: dict[str, str] = {}
    settings = {}
    for value in request.values:
        with _naming_the_variant(request, value):
            chosen = request.load(value).chosen()
        meaning = repr([chosen.get(key) for key in request.keys])
        if meaning in value_by_meaning:
            raise InputError(
                f"--vary has the same value twice: {value_by_meaning[meaning]!r} and {value!r}. "
                "Remove one."
            )
        value_by_meaning[meaning] = value
        settings[value] = settings_of(request, value)
    return settings


def _folder_name(keys: list[str], value: str) -> str:
    """Make a name that any file system takes. The hash keeps values apart that look alike in it."""
    readable = re.sub(r"[^A-Za-z0-9.+-]+", "_", value)[-_MAX_NAME_LENGTH:].strip("._-")
    digest = hashlib.sha256(ascii([keys, value]).encode()).hexdigest()
    return f"{readable or 'value'}-{digest[:_HASH_LENGTH]}"


@contextmanager
def _naming_the_variant(request: Request, value: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        variant = one_line(f"{','.join(request.keys)} {shortened(value)}")
        raise InputError(f"With {variant}: {error}") from None


@contextmanager
def _log_muted() -> Iterator[None]:
    """Keep back the warnings that each run will give itself."""
    was_disabled = log.disabled
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = was_disabled
