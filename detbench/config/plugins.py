"""Imports the modules and files that `PLUGINS` lists."""

import importlib
import importlib.util
import sys
import traceback
import zlib
from pathlib import Path

from detbench.errors import InputError
from detbench.files import missing_file


def import_plugins(names: tuple[str, ...]) -> None:
    for name in names:
        try:
            if name.endswith(".py"):
                _import_file(Path(name).expanduser())
            else:
                _import_module(name)
        except InputError:
            raise
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = (
                "" if "importlib" in frame.filename else f" ({frame.filename}, line {frame.lineno})"
            )
            raise InputError(
                f"PLUGINS lists {name}, which fails to import: {type(error).__name__}: {error}"
                f"{place}. Repair or install it; a file's name must end in .py."
            ) from error


def _import_module(name: str) -> None:
    # `python -m detbench` looks in the working directory and a script does not; both should.
    sys.path.append(str(Path.cwd()))
    try:
        importlib.import_module(name)
    finally:
        sys.path.remove(str(Path.cwd()))


def _import_file(path: Path) -> None:
    if not path.is_file():
        raise missing_file(path, "plug-in")
    name = f"detbench_plugin_{zlib.crc32(bytes(path.resolve())):08x}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
