"""The rules of the code's layout that import-linter cannot express."""

import re
from collections import Counter
from pathlib import Path

import detbench

PACKAGE = Path(detbench.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def modules_matching(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_no_package_has_more_than_twelve_modules():
    sizes = Counter(Path(name).parent for name in SOURCES)
    assert {package: size for package, size in sizes.items() if size > 12} == {}


def test_only_the_runtime_and_kernel_dispatch_test_the_devices_type():
    tests_type = r"""\.type (==|!=|in|not in) |\.is_(cpu|cuda|mps)\b|[=!]= "(cpu|cuda|mps)"""
    found = modules_matching(tests_type + r"|cuda\.is_(available|initialized)")
    assert "runtime/device.py" in found
    elsewhere = {name for name in found if not name.startswith("runtime/")}
    assert elsewhere == {"ops/modes.py", "ops/convolution.py"}


def test_every_model_comes_from_assemble_model():
    assert modules_matching(r"(?<!def )\bbuild_detector\(") == {"assembly/model.py"}


def test_only_resolve_fills_unset_keys():
    # `build_model` only hands on what the caller's config had derived.
    assert modules_matching(r"\.deriving\(") == {"assembly/resolve.py", "assembly/api.py"}
