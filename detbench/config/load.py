"""Reads YAML files and `KEY VALUE` overrides."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from detbench.config.batch_size import with_reference
from detbench.config.keys import FBNET, KEYS
from detbench.config.node import DERIVED, Config, flatten
from detbench.config.plugins import import_plugins
from detbench.config.values import Key
from detbench.config.yaml_text import read_yaml
from detbench.errors import InputError, suggest
from detbench.files import missing_file

_BASE = "_BASE_"
# The first of each pair counts only where the second is unset, so it unsets an inherited one.
_ALTERNATIVES = {"SOLVER.MAX_EPOCHS": "SOLVER.MAX_ITER", "DATASETS.VAL_FRACTION": "DATASETS.TEST"}


class _Layer(NamedTuple):
    """One file's settings, or the overrides, as they were written."""

    where: str
    pairs: list[tuple[str, Any]]
    derived: list[tuple[str, Any]]  # in a run's config.yml: these values count as unset


def load_config(
    path: str | os.PathLike[str] | None = None,
    overrides: Iterable[Any] | Mapping[str, Any] = (),
) -> Config:
    """Load a frozen config, and import its plug-ins. No weights or data are opened.

    Args:
        path: a YAML file, or a shipped recipe's path under `configs/`.
        overrides: `[KEY, VALUE, ...]` as on the command line, or a mapping.
    """
    files = [] if path is None else _read(_find(Path(path), Path()), ())
    pairs = flatten(overrides) if isinstance(overrides, Mapping) else _pair_up(list(overrides))
    last = _Layer("the overrides", list(pairs), [])
    # Plug-ins come first, since they may add keys.
    lists = [
        convert_settings([x], y.where) for y in (*files, last) for x in y.pairs if x[0] == "PLUGINS"
    ]
    import_plugins(lists[-1]["PLUGINS"] if lists else ())
    given: dict[str, Any] = {}
    for layer in files:
        own, unset = (
            convert_settings(layer.pairs, layer.where),
            convert_settings(layer.derived, layer.where),
        )
        given = _layered(given, {k: x for k, x in own.items() if k not in unset or unset[k] != x})
    typed = convert_settings(last.pairs, last.where)
    return with_reference(Config.of(given), Config.of(_layered(given, typed)), typed)


def _layered(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    replaced = {name for other, name in _ALTERNATIVES.items() if later.get(other)}
    return {name: x for name, x in earlier.items() if name not in replaced} | later


def convert_settings(pairs: Iterable[tuple[str, Any]], where: str) -> dict[str, Any]:
    """Convert settings to their keys' types. Unknown keys and wrong values are errors."""
    values = {}
    for name, raw in pairs:
        # A legacy config.yml lists FBNet's keys, which mean nothing without its body.
        if name.startswith("MODEL.FBNET.") or (raw is None and _is_section(name)):
            continue
        if name not in KEYS:
            raise _unknown_key(name, where)
        key = KEYS[name]
        if str(raw).startswith("FBNet") and name.endswith(("_BODY", "_HEAD", "_EXTRACTOR")):
            raise InputError(f"{name} is {raw!r} in {where}, but {FBNET}")
        try:
            value = key.convert(_spelled_out(name, raw))
        except ValueError as error:
            raise InputError(f"{name} is {raw!r} in {where}, but {error}") from None
        if value != key.default and (problem := key.problem(value)):
            raise InputError(f"{name} is {raw!r} in {where}, but {problem}")
        values[name] = value
    return values


def _spelled_out(name: str, raw: Any) -> Any:
    if name == "ACCELERATE":  # YAML reads `on` and `off` as booleans.
        return {"true": "on", "false": "off"}.get(str(raw).lower(), raw)
    return raw


def _is_section(name: str) -> bool:
    return any(key.startswith(f"{name}.") for key in KEYS)


def _unknown_key(name: str, where: str) -> InputError:
    if _is_section(name):
        example = next(key for key in KEYS if key.startswith(f"{name}."))
        return InputError(
            f"{name} in {where} is a section, not a value. Set its keys, such as {example}; in "
            "YAML, a space must follow each colon."
        )
    usable = [key for key in KEYS if not KEYS[key].absent]
    same_leaf = [key for key in usable if key.split(".")[-1] == name.split(".")[-1].upper()]
    near = f" Did you mean {same_leaf[0]}?" if len(same_leaf) == 1 else suggest(name, usable)
    return InputError(f"{name} in {where} is not a config key.{near or ' Remove it.'}")


def _pair_up(words: list[Any]) -> Iterator[tuple[str, Any]]:
    while words:
        name, equals, value = str(words.pop(0)).partition("=")
        if equals:
            yield name, value
        elif words and not (isinstance(words[0], str) and words[0] in KEYS):
            yield name, words.pop(0)
        elif name in KEYS:
            raise InputError(f"The override {name} has no value. Overrides are KEY VALUE pairs.")
        else:
            raise InputError(
                f"{name!r} is left over in the overrides, which are KEY VALUE pairs."
                + (
                    suggest(name, KEYS)
                    or ' Write several values as one, in quotes: "(a.json, b.json)".'
                )
            )


def _find(path: Path, start: Path) -> Path:
    """Look from `start`, then among the shipped recipes."""
    # A wheel has them inside the package, and a checkout beside it, installed or not.
    package = Path(__file__).parents[1]
    recipes = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    within = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    for candidate in (start / path.expanduser(), recipes / within):
        if candidate.exists():
            return candidate
    names = (file.relative_to(recipes).as_posix() for file in recipes.rglob("*.yaml"))
    if not path.is_absolute() and (near := suggest(within.as_posix(), names)):
        raise InputError(f"The config {path} is neither a file nor a shipped recipe.{near}")
    raise missing_file(start / path, "config")


def _read(path: Path, children: tuple[Path, ...]) -> list[_Layer]:
    if path.resolve() in children:
        raise InputError(f"The config {path} is its own {_BASE}, in the end. Break the circle.")
    tree = read_yaml(path)
    try:
        bases = Key((), "", item=str).convert(tree.pop(_BASE, None))
    except ValueError:
        raise InputError(f"{_BASE} in {path} must be a file name, or a list of them.") from None
    files = [_find(Path(base), path.parent) for base in bases]
    layers = [layer for file in files for layer in _read(file, (*children, path.resolve()))]
    derived = tree.pop(DERIVED) if isinstance(tree.get(DERIVED), dict) else {}
    names = Counter(name for name, _ in flatten(tree))
    if repeated := [name for name in names if names[name] > 1]:
        raise InputError(f"{repeated[0]} is repeated in {path}. Keep one of them.")
    with suppress(KeyError, ValueError):  # A plug-in's file may lie beside its config.
        beside = {x: path.parent / x for x in KEYS["PLUGINS"].convert(tree["PLUGINS"])}
        tree["PLUGINS"] = [str(x) if x.is_file() else name for name, x in beside.items()]
    return [*layers, _Layer(str(path), list(flatten(tree)), list(flatten(derived)))]


def stored_config(content: Mapping[str, Any], source: str) -> Config:
    """Return the config that one of our checkpoints was trained with."""
    # Its plug-ins are not imported, so the keys that they added may be unknown.
    pairs = [x for x in flatten(content["config"]) if x[0] in KEYS or not content.get("plugins")]
    values, derived = convert_settings(pairs, source), content["derived"]
    given = {name: x for name, x in values.items() if name not in derived}
    return Config.of(given, {name: x for name, x in values.items() if name in derived})
