"""Reads text and JSON files with helpful errors.

`what` names the kind of file in an error message: "config", for example.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from detbench.errors import InputError, first_line, suggest


def read_text(path: Path, what: str) -> str:
    """Read UTF-8, -16 or -32, with or without a byte order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        raise missing_file(path, what) from None
    except OSError as error:
        raise InputError(
            f"Cannot read the {what} {path}: {error.strerror}. Give the path of a readable file."
        ) from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"The {what} {path} is not Unicode text: byte {error.start} is invalid. "
            "Check that it is the right file, and save it as UTF-8."
        ) from None


def read_json(path: Path, what: str) -> Any:
    return parse_json(read_text(path, what), path, what)


def parse_json(text: str, path: Path, what: str, hook: Callable[[Any], Any] | None = None) -> Any:
    """Parse the text of the file at `path`. `hook` is `json.loads`' `object_hook`."""
    try:
        return json.loads(text, object_hook=hook)
    except json.JSONDecodeError as error:
        raise InputError(
            f"The {what} {path} is not valid JSON: {error.msg} at line {error.lineno}, column "
            f"{error.colno}. Repair it there or, if it was cut short, export it again."
        ) from None
    except RecursionError:
        raise InputError(
            f"The {what} {path} nests too deeply: about 1,000 levels or more, where COCO's format "
            "has five. Check that it is the right file."
        ) from None
    except ValueError as error:  # Python reads no whole number of over 4,300 digits.
        raise InputError(f"The {what} {path} is unreadable: {first_line(error)}.") from None


def missing_file(path: Path, what: str) -> InputError:
    """Return the error for a missing file. It suggests a similar name from the same folder."""
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    advice = suggest(path.name, siblings) or " Check the path."
    if not path.is_absolute():
        advice += f" A relative path starts from {Path.cwd()}."
    return InputError(f"The {what} {path} does not exist.{advice}")


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Read a JSON Lines file, skipping broken lines. A missing file has no records."""
    if not path.is_file():
        return []
    records = []
    for line in path.read_text(errors="replace").splitlines():
        with suppress(ValueError):
            records.append(json.loads(line))
    return records
