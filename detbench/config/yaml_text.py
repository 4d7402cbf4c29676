"""Reads YAML as people write it: with tabs, or with a section opened twice."""

import re
from pathlib import Path
from typing import Any

import yaml

from detbench.errors import InputError
from detbench.files import read_text

_LINE_INDENTED_BY_SPACES = re.compile(r"(?m)^\t* +\t*[^\s#]")
_LEADING_TABS = re.compile(r"(?m)^\t+")
# after a colon or a comma, before a comment, or at the end of a line
_SEPARATING_TABS = re.compile(r"(?m)(?<=[:,])[ \t]*\t|[ \t]*\t[ \t]*(?=#|\r?$)")

_Entry = tuple[yaml.Node, yaml.Node]  # a mapping's key and its value


def read_yaml(path: Path) -> dict[Any, Any]:
    """Read a config file into nested dicts. Numbers and dates stay text."""
    text = _replace_tabs(read_text(path, "config"))
    try:
        tree = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError, KeyError) as error:
        raise _invalid_yaml_error(path, error) from None
    if not isinstance(tree, dict | None):
        raise InputError(f"The config {path} holds no settings. It needs `KEY: value` lines.")
    return tree or {}


def _replace_tabs(text: str) -> str:
    """Turn tabs, which PyYAML refuses, into spaces wherever their meaning is clear."""
    # If tabs and spaces both indent, the nesting would depend on the width of a tab.
    if not _LINE_INDENTED_BY_SPACES.search(text):
        text = _LEADING_TABS.sub(lambda tabs: "  " * len(tabs[0]), text)
    return _SEPARATING_TABS.sub(" ", text)


def _invalid_yaml_error(path: Path, error: Exception) -> InputError:
    mark = getattr(error, "problem_mark", None)
    position = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    problem = getattr(error, "problem", None) or getattr(error, "reason", None) or str(error)
    fix = "Indent with spaces, not tabs." if "\\t" in problem else "Repair it there."
    return InputError(f"The config {path} is not valid YAML: {problem}{position}. {fix}")


class _Loader(yaml.SafeLoader):
    """Joins repeated sections, and refuses a key that is repeated with another value.

    PyYAML would silently keep only the last of them.
    """

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        if isinstance(node, yaml.MappingNode) and node.value:
            entries: dict[str, _Entry] = {}
            for key, value in node.value:
                name = str(key.value)
                if name in entries:
                    entries[name] = self._join(entries[name], (key, value))
                else:
                    entries[name] = (key, value)
            node = yaml.MappingNode(node.tag, list(entries.values()))
        return super().construct_mapping(node, deep=True)

    def _join(self, first: _Entry, second: _Entry) -> _Entry:
        """Return the entry that stands for two entries with the same key."""
        first_key, first_value = first
        second_key, second_value = second
        if first_value is second_value:  # the same YAML alias
            return first
        if _is_section(first_value) and _is_blank(second_value):
            return first
        if _is_blank(first_value) and _is_section(second_value):
            return second
        if _is_section(first_value) and _is_section(second_value):
            joined = yaml.MappingNode(first_value.tag, first_value.value + second_value.value)
            return first_key, joined
        first_object = self.construct_object(first_value, deep=True)
        second_object = self.construct_object(second_value, deep=True)
        if first_object != second_object:
            line = first_key.start_mark.line + 1
            raise yaml.MarkedYAMLError(
                problem=(
                    f"{second_key.value}, first set at line {line}, is repeated with another value"
                ),
                problem_mark=second_key.start_mark,
            )
        return first


def _is_section(node: yaml.Node) -> bool:
    return isinstance(node, yaml.MappingNode)


def _is_blank(node: yaml.Node) -> bool:
    return node.value == ""


def _construct_list(loader: _Loader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


def _construct_text(loader: _Loader, node: Any) -> str:
    return node.value


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _construct_list)
# Each key converts the text to its own type. YAML would make 010 eight, and 2024-05-01 a date.
_Loader.add_constructor("tag:yaml.org,2002:int", _construct_text)
_Loader.add_constructor("tag:yaml.org,2002:float", _construct_text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _construct_text)
