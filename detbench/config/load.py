"""Reads YAML files and `KEY VALUE` overrides."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from detbench.config.batch_size import with_reference
from detbench.config.keys import KEYS
from detbench.config.node import DERIVED, Config, flatten
from detbench.config.values import Key
from detbench.config.yaml_text import read_yaml
from detbench.errors import InputError, suggest
from detbench.files import missing_file

_BASE = "_BASE_"
_SECTIONS = {name[:i] for name in KEYS for i, letter in enumerate(name) if letter == "."}


def load_config(
    path: str | os.PathLike[str] | None = None,
    overrides: Iterable[Any] | Mapping[str, Any] = (),
) -> Config:
    """Load a frozen config. No weights or data are opened.

    Args:
        path: a YAML file, or a shipped recipe's path under `configs/`.
        overrides: `[KEY, VALUE, ...]` as on the command line, or a mapping.
    """
    given = {} if path is None else _read(_find(Path(path), Path()), ())
    pairs = flatten(overrides) if isinstance(overrides, Mapping) else _pair_up(list(overrides))
    typed = checked(pairs, "the overrides")
    return with_reference(Config.of(given), Config.of(_layered(given, typed)), typed)


def _layered(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """A run's length is in steps or in epochs, whichever was set last."""
    if later.get("SOLVER.MAX_EPOCHS"):
        earlier = {name: x for name, x in earlier.items() if name != "SOLVER.MAX_ITER"}
    return earlier | later


def checked(pairs: Iterable[tuple[str, Any]], where: str) -> dict[str, Any]:
    """Convert settings to their keys' types. Unknown keys and wrong values are errors."""
    values = {}
    for name, raw in pairs:
        if name in _SECTIONS and raw is None:
            continue
        if name not in KEYS:
            raise _unknown_key(name, where)
        key = KEYS[name]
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
    if name == "PATHS_CATALOG" and str(raw).replace("\\", "/").endswith(KEYS[name].default):
        return KEYS[name].default  # A legacy config.yml has the built-in catalog's full path.
    return raw


def _unknown_key(name: str, where: str) -> InputError:
    if name in _SECTIONS:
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


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"The config {path} is its own {_BASE}, in the end. Break the circle.")
    tree = read_yaml(path)
    values: dict[str, Any] = {}
    try:
        bases = Key((), "", item=str).convert(tree.pop(_BASE, None))
    except ValueError:
        raise InputError(f"{_BASE} in {path} must be a file name, or a list of them.") from None
    for base in bases:
        values = _layered(
            values, _read(_find(Path(base), path.parent), (*children, path.resolve()))
        )
    derived = tree.pop(DERIVED) if isinstance(tree.get(DERIVED), dict) else {}
    names = Counter(name for name, _ in flatten(tree))
    if repeated := [name for name in names if names[name] > 1]:
        raise InputError(f"{repeated[0]} is repeated in {path}. Keep one of them.")
    own, unset = (checked(flatten(part), str(path)) for part in (tree, derived))
    return _layered(values, {k: x for k, x in own.items() if k not in unset or unset[k] != x})


def stored_config(content: Mapping[str, Any], source: str) -> Config:
    """Return the config that one of our checkpoints was trained with."""
    values, derived = checked(flatten(content["config"]), source), content["derived"]
    given = {name: x for name, x in values.items() if name not in derived}
    return Config.of(given, {name: values[name] for name in derived})
