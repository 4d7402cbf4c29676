"""Reading users' text files, and writing ours whole or not at all."""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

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
    near = suggest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
    start = "" if path.is_absolute() else f" A relative path starts from {Path.cwd()}."
    return InputError(f"The {what} {path} does not exist.{near or ' Check the path.'}{start}")


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that takes `path`'s place only once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # The rename is durable once its folder is synced.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            with suppress(OSError):  # Some file systems cannot sync a folder.
                os.fsync(folder)
        finally:
            os.close(folder)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any, *, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")


def append_json(path: Path, record: dict[str, Any]) -> None:
    """Add a line to a JSON Lines file. JSON has no NaN, so that becomes null."""
    lost = [k for k, x in record.items() if isinstance(x, float) and not math.isfinite(x)]
    plain = record | dict.fromkeys(lost)
    with path.open("a") as file:
        file.write(json.dumps(plain) + "\n")


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """Read the whole lines of a file that need not exist."""
    records = []
    for line in path.read_text(errors="replace").splitlines() if path.is_file() else ():
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


@contextmanager
def writing_to(output: Path) -> Iterator[None]:
    """Explain a failure to write a command's `--output`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot write to {output}: {error.strerror or error}. Choose another --output."
        ) from None
