"""Imports users' code: what `PLUGINS` lists, installed entry points, and a legacy catalog file."""

import importlib
import importlib.util
import re
import sys
import traceback
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from detbench.config.keys import KEYS
from detbench.config.node import Config, flatten
from detbench.config.values import Key
from detbench.errors import InputError
from detbench.files import missing_file

_ADDED = "Added by a plug-in."


def add_config_keys(defaults: Mapping[str, Any]) -> None:
    """Add keys, such as `{"MODEL.MINE.WIDTH": 128}`. Each takes values of its default's type."""
    for name, default in flatten(defaults):
        default = tuple(default) if isinstance(default, list) else default
        key = Key(default, _ADDED, item=str if default == () else None)
        samples = default if isinstance(default, tuple) else (default,)
        if not re.fullmatch(r"[A-Z]\w*(\.[A-Z]\w*)*", name) or {type(x) for x in samples} - {
            bool,
            int,
            float,
            str,
        }:
            raise InputError(
                f"Cannot add the key {name} with the default {default!r}. Names are in capitals, "
                "and defaults are bool, int, float, str, or a tuple of one of them."
            )
        if KEYS.get(name) != key and any(
            f"{x}.".startswith(f"{name}.") or name.startswith(f"{x}.") for x in KEYS
        ):
            raise InputError(f"Cannot add the key {name}: it exists already. Pick another name.")
        KEYS[name] = key


def import_plugins(names: tuple[str, ...]) -> None:
    installed_plugins()
    for name in names:
        # `python -m detbench` looks in the working directory and a script does not; both should.
        file = Path(name).expanduser()
        folder = str(file.resolve().parent if name.endswith(".py") else Path.cwd())
        sys.path.append(folder)
        try:
            with _explained(f"PLUGINS lists {name}"):
                _import_file(file) if name.endswith(".py") else importlib.import_module(name)
        finally:
            sys.path.remove(folder)


@cache
def installed_plugins() -> list[str]:
    """Import the entry points of the group `detbench.plugins`, and return their names."""
    points = sorted(entry_points(group="detbench.plugins"), key=lambda point: point.name)
    for point in points:
        with _explained(f"A package has installed the plug-in {point.name} ({point.value})"):
            point.load()
    return [point.name for point in points]


def plugins_of(cfg: Config) -> list[str]:
    """Name, for a checkpoint, whatever may have added to its model or its keys."""
    added = any(key.doc == _ADDED for key in KEYS.values())
    return [*cfg.PLUGINS, *installed_plugins()] or ["the training script's own"] * added


def import_catalog(path: str) -> ModuleType | None:
    """A legacy config.yml has the built-in catalog's full path, which need not exist here."""
    built_in, file = KEYS["PATHS_CATALOG"].default, Path(path).expanduser()
    if path == built_in or (path.replace("\\", "/").endswith(built_in) and not file.exists()):
        return None
    with _explained(f"PATHS_CATALOG is {path}"):
        return _import_file(file)


@contextmanager
def _explained(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if "importlib" in frame.filename else f" ({frame.filename}, line {frame.lineno})"
        raise InputError(
            f"{origin}, which fails to import: {type(error).__name__}: {error}{place}. Repair or "
            "install it; a file's name must end in .py."
        ) from error


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise missing_file(path, "plug-in")
    name = f"detbench_plugin_{zlib.crc32(bytes(path.resolve())):08x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]
