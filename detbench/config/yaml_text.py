"""Reads YAML as people write it: with tabs, or with a section opened twice."""

import re
from pathlib import Path
from typing import Any

import yaml

from detbench.errors import InputError
from detbench.files import read_text


def read_yaml(path: Path) -> dict[Any, Any]:
    text = read_text(path, "config")
    # Where no line is indented by spaces, tabs can only mean one thing.
    if not re.search(r"(?m)^\t* +\t*[^\s#]", text):
        text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
    text = re.sub(r"(?m)(?<=[:,])[ \t]*\t|[ \t]*\t[ \t]*(?=#|\r?$)", " ", text)
    try:
        tree = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError, KeyError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", None) or str(error)
        fix = "Indent with spaces, not tabs." if "\\t" in problem else "Repair it there."
        raise InputError(f"The config {path} is not valid YAML: {problem}{place}. {fix}") from None
    if not isinstance(tree, dict | None):
        raise InputError(f"The config {path} holds no settings. It needs `KEY: value` lines.")
    return tree or {}


class _Loader(yaml.SafeLoader):
    """YAML lets a repeated key replace the first without a word. Here sections are joined."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            first_key, first = seen.setdefault(str(key.value), (key, value))
            if first is value or (value.value == "" and isinstance(first, yaml.MappingNode)):
                continue
            if first.value == "" and isinstance(value, yaml.MappingNode):
                seen[str(key.value)] = key, value
            elif isinstance(first, yaml.MappingNode) and isinstance(value, yaml.MappingNode):
                both = yaml.MappingNode(first.tag, first.value + value.value)
                seen[str(key.value)] = first_key, both
            elif self.construct_object(first, True) != self.construct_object(value, True):
                line = first_key.start_mark.line + 1
                problem = f"{key.value}, first set at line {line}, is repeated with another value"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        joined = yaml.MappingNode(node.tag, list(seen.values())) if seen else node
        return super().construct_mapping(joined, deep=True)


def _tuple(loader: _Loader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _tuple)
# Left as typed, for the key's own type to read: YAML makes 010 eight, and 2024-05-01 a date.
for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)
