"""Reads YAML files and `KEY VALUE` overrides."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from detbench.config.batch_size import with_reference
from detbench.config.keys import KEYS
from detbench.config.node import DERIVED, Config, flatten
from detbench.config.values import Key
from detbench.errors import InputError, suggest
from detbench.files import missing_file, read_text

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
    return with_reference(Config.of(given), Config.of(given | typed), typed)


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
    tree = _parse(path)
    values: dict[str, Any] = {}
    try:
        bases = Key((), "", item=str).convert(tree.pop(_BASE, None))
    except ValueError:
        raise InputError(f"{_BASE} in {path} must be a file name, or a list of them.") from None
    for base in bases:
        values |= _read(_find(Path(base), path.parent), (*children, path.resolve()))
    derived = tree.pop(DERIVED) if isinstance(tree.get(DERIVED), dict) else {}
    names = Counter(name for name, _ in flatten(tree))
    if repeated := [name for name in names if names[name] > 1]:
        raise InputError(f"{repeated[0]} is repeated in {path}. Keep one of them.")
    own, unset = (checked(flatten(part), str(path)) for part in (tree, derived))
    return values | {name: x for name, x in own.items() if name not in unset or unset[name] != x}


def _parse(path: Path) -> dict[Any, Any]:
    try:
        tree = yaml.load(read_text(path, "config"), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", "it nests too deeply")
        fix = "Indent with spaces, not tabs." if "\\t" in problem else "Repair it there."
        raise InputError(f"The config {path} is not valid YAML: {problem}{place}. {fix}") from None
    if not isinstance(tree, dict | None):
        raise InputError(f"The config {path} holds no settings. It needs `KEY: value` lines.")
    return tree or {}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML would let replace the first without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if str(key.value) in lines:
                problem = f"{key.value}, first set at line {lines[str(key.value)]}, is repeated"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[str(key.value)] = key.start_mark.line + 1
        return super().construct_mapping(node, deep=True)


def _tuple(loader: _Loader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _tuple)
# Left as typed, for the key's own type to read: YAML makes 010 eight, and 2024-05-01 a date.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)
