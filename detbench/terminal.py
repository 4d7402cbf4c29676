"""Prints text that may hold users' names, whatever their characters and the console's encoding."""

import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from typing import TextIO

# Control characters but the line feed, line separators, the marks that reverse the direction of
# text, and the lone surrogates that stand for the bytes of an undecodable file name.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace the characters that a terminal would act on with their escape sequences."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Make a name printable, and keep it on one line."""
    return printable(text).replace("\n", r"\n")


def encodable(text: str, stream: TextIO) -> str:
    """Escape the characters that a stream's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def shell_command(words: Iterable[object]) -> str:
    """Join words into a command that can be pasted into this system's shell."""
    texts = [str(word) for word in words]
    return subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)


def say(text: str, *, to_stderr: bool = False) -> None:
    """Print a line. It takes one write, so that the lines of several ranks do not mix."""
    stream = sys.stderr if to_stderr else sys.stdout
    stream.write(encodable(printable(text), stream) + "\n")
    stream.flush()
