"""Parses XML within limits, and without entities."""

from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from detbench.data.limits import MAX_XML_BYTES, MAX_XML_DEPTH, MAX_XML_TAG_BYTES, MAX_XML_TAGS
from detbench.errors import InputError
from detbench.files import read_bytes

_CHUNK_BYTES = 2**20


def read_xml(path: Path) -> Element:
    content = read_bytes(path, "annotation file", max_bytes=MAX_XML_BYTES)
    try:
        return _parse(content)
    except _Refused as refusal:
        raise InputError(f"The annotation file {path} {refusal}") from None
    except (expat.ExpatError, ValueError, LookupError) as error:  # or an unknown encoding
        raise InputError(
            f"The annotation file {path} is not valid XML: {error}. Repair it there, save it as "
            "UTF-8 or, if it was cut short, export it again."
        ) from None


class _Refused(Exception):
    """The text continues "FILE ..."."""


class _ShallowTreeBuilder:
    def __init__(self) -> None:
        self.builder = TreeBuilder()
        self._depth = 0

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > MAX_XML_DEPTH:
            _refuse_over(f"{MAX_XML_DEPTH} levels of nesting")
        self.builder.start(tag, attributes)

    def end(self, tag: str) -> None:
        self._depth -= 1
        self.builder.end(tag)


def _parse(content: bytes) -> Element:
    if content.count(b"<") > MAX_XML_TAGS:
        _refuse_over(f"{MAX_XML_TAGS:,} tags")
    tree = _ShallowTreeBuilder()
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = tree.start
    parser.EndElementHandler = tree.end
    parser.CharacterDataHandler = tree.builder.data
    parser.StartDoctypeDeclHandler = _refuse_definitions
    for start in range(0, len(content), _CHUNK_BYTES):
        # expat scans an unfinished tag anew with each chunk, which takes quadratic time.
        if start - parser.CurrentByteIndex > MAX_XML_TAG_BYTES:
            _refuse_over(f"{MAX_XML_TAG_BYTES:,} bytes in one tag")
        parser.Parse(content[start : start + _CHUNK_BYTES], False)
    parser.Parse(b"", True)
    return tree.builder.close()


def _refuse_over(limit: str) -> NoReturn:
    raise _Refused(f"has over {limit}, which is the limit. Check that it is the right file.")


def _refuse_definitions(
    name: str, system_id: str | None, public_id: str | None, has_internal_subset: bool
) -> None:
    """An entity can stand for gigabytes of text, or for another file's."""
    if system_id or has_internal_subset:
        raise _Refused(
            "has a <!DOCTYPE> that can define entities, which are not read. No labelling tool "
            "writes one: remove it, and write out what its entities stand for."
        )
