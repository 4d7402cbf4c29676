"""Tells an export's format by offering its files to the readers."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from detbench import outputs
from detbench.console import log
from detbench.data.readers import FOLDER_READERS, JSON_READERS, XML_READERS
from detbench.data.readers.common.export import Export
from detbench.data.readers.common.labels import MALFORMED, LabelledImage, Labels
from detbench.data.readers.common.xml_file import read_xml
from detbench.errors import InputError, first_line, shortened
from detbench.files import parse_json, read_start, read_text

COCO = "COCO"

_WHAT = "annotation file"
_PARTS_OF_YOLO = (".yaml", ".yml", ".txt", ".names", ".data")


class Recognised(NamedTuple):
    format: str
    labels: Labels  # empty for COCO, whose files are large, and are read one split at a time
    files: list[Path]


def recognise(export: Export) -> Recognised:
    """Read the format that labels the most images. Projects often keep converted copies too."""
    if export.file:
        return _recognise_file(export, export.file)
    search = _Search()
    for file in export.folder.files(".json", ".xml"):
        search.offer(Path(file))
    for name, read in FOLDER_READERS.items():
        # Reading a folder of files is slow, so it is done only if that format could win.
        could_win = name == "YOLO" and len(export.folder.files(".txt")) > search.most_images()
        if (could_win or not search.found) and (labels := read(export)):
            search.add(name, labels, files=[])
    if not search.found:
        for conversion in search.conversions:
            search.read(conversion)
    return search.choose(export)


def _recognise_file(export: Export, file: Path) -> Recognised:
    search = _Search()
    syntax = _syntax_of(file)
    if syntax in (".json", ".xml"):
        search.read(file)
    elif syntax in _PARTS_OF_YOLO and (labels := FOLDER_READERS["YOLO"](export)):
        search.add("YOLO", labels, files=[])
    if search.found:
        return next(iter(search.found.values()))
    if syntax == ".json":
        return Recognised(COCO, Labels([]), [file])  # Its reader says what the file lacks.
    raise export.unknown_format_error()


def _syntax_of(file: Path) -> str:
    """Return the suffix that suits a file's first character, or else its own."""
    suffix = file.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return suffix  # It too may start with a bracket.
    return {b"{": ".json", b"[": ".json", b"<": ".xml"}.get(read_start(file, _WHAT)[:1], suffix)


class _PanopticError(InputError):
    """Such a file may lie beside the labels without being one of them."""


class _Search:
    """What has been found in an export's files so far."""

    def __init__(self) -> None:
        self.found: dict[str, Recognised] = {}
        # What `convert` wrote has no splits and lacks later edits, and what `predict` wrote is not
        # corrected yet. So these come last.
        self.conversions: list[Path] = []
        self._image_counts: dict[str, int] = defaultdict(int)
        self._faults: dict[Path, InputError] = {}
        self._empty_files: list[Path] = []

    def most_images(self) -> int:
        return max(self._image_counts.values(), default=0)

    def add(self, name: str, labels: Labels, files: list[Path]) -> None:
        recognised = self.found.setdefault(name, Recognised(name, Labels([]), []))
        recognised.labels.extend(labels)
        recognised.files.extend(files)
        # A detector's results may name each image many times, in rows that are no labels.
        usable = (x for x in labels.images if x.has_labels and x.num_malformed <= len(x.objects))
        self._image_counts[name] += len({image.file or image for image in usable})

    def offer(self, file: Path) -> None:
        """Read a file of a folder. Whether a fault matters is known only once the format is."""
        try:
            start = read_start(file, _WHAT)
            if not start:
                self._empty_files.append(file)
            elif re.search(rb"(converted|predicted)_by", start) and outputs.is_unedited_labels(
                file
            ):
                self.conversions.append(file)
            else:
                self.read(file)
        except InputError as fault:
            self._faults[file] = fault

    def choose(self, export: Export) -> Recognised:
        if not self.found:
            faults = [*self._faults.values(), *map(_empty_file_error, self._empty_files)]
            raise faults[0] if faults else export.unknown_format_error()
        name = max(self.found, key=lambda name: (self._image_counts[name], name == COCO))
        chosen = self.found.pop(name)
        for other in self.found.values():
            where = other.files[0] if other.files else other.labels.images[0].label_file
            log.warning(
                f"{export.path} is read as {name}. It also holds labels in the format of "
                f"{other.format}, such as {where}. To use those, name their file or folder."
            )
        self._account_for_unread_files(chosen, export)
        return chosen

    def _account_for_unread_files(self, chosen: Recognised, export: Export) -> None:
        """A file that lies among the labels, or is named like them, is one of them."""
        places = {(file.parent, file.suffix) for file in chosen.files}
        names = {file.name for file in chosen.files}

        def is_label_file(file: Path) -> bool:
            return (file.parent, file.suffix) in places or file.name in names

        for file in filter(is_label_file, self._faults):
            if not isinstance(self._faults[file], _PanopticError):
                raise self._faults[file]
        for file in filter(is_label_file, self._empty_files):
            if len(chosen.files) != len(chosen.labels.images) or file.name in names:
                raise _empty_file_error(file)
            # With a file for each image, an empty one stands for an image without objects.
            chosen.labels.images.append(LabelledImage(file, [file.stem]))
            chosen.files.append(file)

    def read(self, file: Path) -> None:
        """Add the labels of a JSON or XML file, if it has any."""
        if _syntax_of(file) == ".xml":
            self._translate(read_xml(file), file, XML_READERS)
            return
        text = read_text(file, _WHAT)
        if '"segments_info"' in text and '"image_id"' in text and '"segmentation"' not in text:
            raise _PanopticError(
                f"{file} is in COCO's panoptic format, which detbench does not read. Use the "
                "labels of the instances, or export them as COCO's polygons or RLEs."
            )
        num_images = _count_coco_images(text)
        if num_images is None:
            document = parse_json(text, file, _WHAT)
            if not (isinstance(document, dict) and {"images", "categories"} <= document.keys()):
                self._translate(document, file, JSON_READERS)
                return
            num_images = len(document["images"]) if isinstance(document["images"], list) else 0
        self.add(COCO, Labels([]), [file])
        self._image_counts[COCO] += num_images

    def _translate(
        self, document: Any, file: Path, readers: Mapping[str, Callable[[Any, Path], Labels | None]]
    ) -> None:
        for name, read in readers.items():
            try:
                labels = read(document, file)
            except InputError:
                raise
            except MALFORMED as error:
                cause = f"{error} is missing" if type(error) is KeyError else first_line(error)
                raise InputError(
                    f"{file} looks like {name}'s format, but is not laid out as that is "
                    f"({shortened(cause)}). Export it again."
                ) from None
            if labels is not None:
                self.add(name, labels, [file])
                return


def _empty_file_error(file: Path) -> InputError:
    return InputError(f"The {_WHAT} {file} is empty. Export it again, or remove it.")


class _CocoOutline(msgspec.Struct):
    images: list[msgspec.Raw]
    categories: msgspec.Raw


def _count_coco_images(text: str) -> int | None:
    """Skim a file without building its objects. None if it is not plainly COCO's."""
    try:
        return len(msgspec.json.decode(text, type=_CocoOutline).images)
    except (msgspec.DecodeError, RecursionError):
        return None
