"""A key's type and range, and the conversion of what people type into it."""

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any

from detbench.errors import suggest

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_TYPE_NAMES = {bool: "True or False", int: "a whole number", str: "text"}

Rule = Callable[[Any], str | None]
"""Returns what is wrong with a value, or None."""


def at_least(low: float) -> Rule:
    return lambda value: None if value >= low else f"it must be at least {low}."


def above(low: float) -> Rule:
    return lambda value: None if value > low else f"it must be above {low}."


def between(low: float, high: float) -> Rule:
    return lambda value: None if low <= value <= high else f"it must be from {low} to {high}."


def milestone(value: float) -> str | None:
    usable = 0 <= value < 1 or (value >= 1 and isinstance(value, int))
    return None if usable else "it takes whole numbers of steps, or fractions below 1."


def one_of(*choices: str) -> Rule:
    def rule(value: str) -> str | None:
        if value in choices:
            return None
        return f"detbench does not have that.{suggest(value, choices)} Use {', '.join(choices)}."

    vars(rule)["choices"] = choices  # for the reference page
    return rule


@dataclass(frozen=True)
class Key:
    default: Any
    doc: str
    rule: Rule | None = None  # for a tuple, applies to each item
    item: type | None = None  # a tuple's item type, where the default does not show it
    length: tuple[int, float] = (0, math.inf)  # a tuple's least and most items
    nested: bool = False  # a tuple's items may be tuples themselves
    infinite: bool = False  # a number may be inf
    absent: str = ""  # the key's feature does not exist: why only its default is accepted

    def convert(self, value: Any) -> Any:
        """Return the value in this key's type, or raise ValueError with what is wrong."""
        if self.infinite and _float(str(value).removeprefix(".")) == math.inf:
            return math.inf
        if not isinstance(self.default, tuple):
            return _scalar(value, type(self.default))
        return tuple(self._convert_item(item) for item in _items(value, self._item_type))

    def problem(self, value: Any) -> str | None:
        """Return what is wrong with a converted value, or None."""
        if self.absent and value != self.default:
            return f"{self.absent} Remove the key."
        least, most = self.length
        if isinstance(value, tuple) and not least <= len(value) <= most:
            return f"it takes {least}{'' if least == most else ' or more'} values."
        problems = map(self.rule, _leaves(value)) if self.rule else ()
        return next((problem for problem in problems if problem), None)

    @property
    def _item_type(self) -> type:
        return self.item or type(self.default[0])

    def _convert_item(self, item: Any) -> Any:
        if self.nested and isinstance(item, list | tuple):
            return tuple(self._convert_item(inner) for inner in item)
        return item if self._item_type is object else _scalar(item, self._item_type)


def _leaves(value: Any) -> list[Any]:
    return [leaf for x in value for leaf in _leaves(x)] if isinstance(value, tuple) else [value]


def _items(value: Any, kind: type) -> list[Any]:
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    text = value.strip()
    if text[:1] + text[-1:] in ("()", "[]"):
        if "\\" not in text:  # Python would take the \t in C:\train.json for a tab.
            try:
                literal = ast.literal_eval(text)
                return list(literal) if isinstance(literal, list | tuple) else [literal]
            except (ValueError, SyntaxError, TypeError, RecursionError):
                pass  # The shell has removed the quotes.
        text = text[1:-1]
    elif kind is str:
        return [text] if text else []
    return [part.strip() for part in text.split(",") if part.strip()]


def _scalar(value: Any, kind: type) -> Any:
    if kind is str and value is None:
        return ""
    if isinstance(value, str | Real | PathLike):
        text = str(value)
        if kind is str:
            return text[1:-1] if len(text) > 1 and text[0] + text[-1] in ("''", '""') else text
        if kind is bool and text.strip().lower() in _BOOLEANS:
            return _BOOLEANS[text.strip().lower()]
        if kind is int and text.strip().isdecimal() and len(text) < 99:
            return int(text)
        number = _float(text)
        if kind is Real:
            kind = int if number.is_integer() else float
        if (kind is float and math.isfinite(number)) or (kind is int and number.is_integer()):
            return kind(number)
    raise ValueError(f"it takes {_TYPE_NAMES.get(kind, 'a number')}.")


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
