"""Finds images by name anywhere in an export, whatever folders its labels give for them."""

import filecmp
import operator
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from detbench.data.images.formats import IMAGE_SUFFIXES
from detbench.data.readers.common.folder import ExportFolder
from detbench.data.readers.common.labels import LabelledImage
from detbench.data.readers.common.splits import is_split_folder, split_of_name, split_of_path
from detbench.errors import InputError

_IMAGE_FOLDER = re.compile(r"(?i)image|imgs?\b|photo|picture|frames|^data$|^sources$")
_DERIVED_FOLDER = re.compile(r"(?i)mask|segmentation(class|object)|visuali[sz]|^vi[sz]$|predict")
_SURELY_DERIVED_FOLDER = re.compile(r"(?i)masks|segmentation(class|object).*|.*visuali[sz]ation")


class ImageIndex:
    """The images in and below a folder, by their stems."""

    def __init__(self, folder: ExportFolder, *, may_leave: bool) -> None:
        """With `may_leave`, images are also looked for around the folder, and by a full path."""
        self.root = folder.root
        self._may_leave = may_leave
        self._has_looked_around = False
        self._excluded: set[str] = set()
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_folder: dict[str, dict[str, str]] = defaultdict(dict)  # and then by name
        self.add(folder.files(*IMAGE_SUFFIXES))

    def add(self, files: Iterable[str]) -> None:
        for file in map(os.path.abspath, files):
            folder, name = os.path.split(file)
            if name not in self._by_folder[folder] and file not in self._excluded:
                self._by_folder[folder][name] = file
                self._by_stem[stem_of(name)].append(file)

    def remove(self, files: Iterable[Path]) -> None:
        """Forget pictures that have turned out to be labels, and never add them again."""
        for file in map(os.path.abspath, files):
            self._excluded.add(file)
            folder, name = os.path.split(file)
            if self._by_folder[folder].pop(name, None):
                self._by_stem[stem_of(name)].remove(file)

    def in_folders(self, folders: Iterable[str]) -> list[str]:
        return [file for folder in sorted(folders) for file in self._by_folder[folder].values()]

    def has_stem(self, name: str) -> bool:
        return bool(self._by_stem.get(stem_of(name)))

    def look_around(self) -> None:
        """Add the images that would lie beside a folder of labels."""
        if self._has_looked_around or not self._may_leave:
            return
        self._has_looked_around = True
        root = Path(os.path.abspath(self.root))
        parents = root.parents[: 2 if is_split_folder(root.name) else 1]  # two for labels/train
        for parent in parents:
            with suppress(OSError, InputError):
                for entry in sorted(parent.iterdir()):
                    if entry.suffix.lower() in IMAGE_SUFFIXES and parent == root.parent:
                        self.add([str(entry)])
                    elif entry.is_dir() and _may_hold_images(entry.name):
                        self.add(ExportFolder(entry).files(*IMAGE_SUFFIXES))

    def find_all(self, images: Sequence[LabelledImage], *, any_suffix: bool = True) -> None:
        """Set the `file` of each image that has none, if it can be found."""
        wanted = [image for image in images if image.file is None]
        for image in wanted:
            image.file = self._find(image, any_suffix)
        if not all(image.file for image in wanted) and not self._is_self_contained(images):
            self.look_around()
            for image in wanted:
                image.file = image.file or self._find(image, any_suffix)
        self._drop_namesakes(images, set(wanted))

    def _is_self_contained(self, images: Sequence[LabelledImage]) -> bool:
        """Around a folder that holds its own images lie other data sets, with their namesakes."""
        root = os.path.abspath(self.root)
        return not is_split_folder(os.path.basename(root)) and any(
            image.file and image.file.startswith(root + os.sep) for image in images
        )

    def _find(self, image: LabelledImage, any_suffix: bool) -> str | None:
        for name in (*image.names, *_before_upload(image.names[0])):
            parts = path_parts(name)
            if self._may_leave and len(parts) > 1:
                as_written = os.path.join(image.label_file.parent, "/".join(parts))
                if os.path.isfile(as_written):
                    return os.path.abspath(as_written)
            candidates = [
                file
                for file in self._by_stem.get(stem_of(parts[-1]), ())
                if _suffix(file) == _suffix(name) or (any_suffix and not _is_derived(file))
            ]
            if candidates:
                return _choose(candidates, parts, image.label_file)
        return None

    def _drop_namesakes(self, images: Sequence[LabelledImage], found: set[LabelledImage]) -> None:
        """Do not take train/1.jpg in place of an absent val/1.jpg.

        Where two folders give the same names to different pictures, a name alone says nothing.
        """
        by_label_folder = defaultdict(list)
        for image in images:
            if image.file:
                label_folder = os.path.dirname(image.label_file)
                by_label_folder[label_folder].append((image, os.path.dirname(image.file)))
        for members in by_label_folder.values():
            (home, _), *others = Counter(folder for _, folder in members).most_common()
            rivals = {folder for folder, _ in others if self._reuse_names(home, folder)}
            for image, folder in members:
                if folder in rivals and image in found and not _points_to(image, folder):
                    image.file = None

    def _reuse_names(self, first: str, second: str) -> bool:
        files = self._by_folder[first]
        return any(
            name in files and not filecmp.cmp(files[name], file, shallow=False)
            for name, file in self._by_folder[second].items()
        )


def path_parts(name: str) -> list[str]:
    return name.replace("\\", "/").split("/")


def stem_of(name: str) -> str:
    """Drop an image's suffix, and the differences in spelling that names pick up on the way.

    macOS decomposes accents, Windows ignores case, and web tools escape or replace spaces.
    """
    stem = name[: len(name) - len(_suffix(name))]
    return unicodedata.normalize("NFC", unquote(stem)).replace(" ", "_").lower()


def names_for(label_file: Path, stated: str) -> list[str]:
    """Return the names of the one image of a label file.

    The label file's own stem comes first, since renaming both files leaves the stated name stale.
    """
    if stem_of(path_parts(stated)[-1]) == stem_of(label_file.stem):
        return [stated]
    return [label_file.stem, stated] if stated else [label_file.stem]


def _before_upload(name: str) -> list[str]:
    """Label Studio puts eight hexadecimal digits before the name of each file that it is given."""
    match = re.fullmatch(r"[0-9a-f]{8}-(.+)", path_parts(name)[-1])
    return [match[1]] if match else []


def _suffix(name: str) -> str:
    suffix = name[name.rfind(".") :].lower()
    return suffix if suffix in IMAGE_SUFFIXES else ""


def _may_hold_images(folder_name: str) -> bool:
    return bool(_IMAGE_FOLDER.search(folder_name) or is_split_folder(folder_name))


def _is_derived(file: str) -> bool:
    """Tell whether a file is certainly a mask or a drawing. A folder face_mask may hold photos."""
    return bool(_SURELY_DERIVED_FOLDER.fullmatch(os.path.basename(os.path.dirname(file))))


def _points_to(image: LabelledImage, folder: str) -> bool:
    """Tell whether an image's labels name a folder, or belong to its split."""
    folder_name = os.path.basename(folder)
    if any(folder_name in path_parts(name)[:-1] for name in image.names):
        return True
    split = split_of_name(folder_name)
    return split is not None and split == split_of_name(image.label_file.stem)


def _choose(candidates: list[str], stated: list[str], label_file: Path) -> str:
    """Return the likeliest of the files that have an image's stem."""
    if len(candidates) == 1:
        return candidates[0]
    label_path = Path(os.path.abspath(label_file))
    fits = [_fit(Path(file), stated, label_path) for file in candidates]
    best, *rivals = [file for file, fit in zip(candidates, fits, strict=True) if fit == max(fits)]
    for rival in rivals:
        if not filecmp.cmp(best, rival, shallow=False):
            raise InputError(
                f"{'/'.join(stated)} in {label_file} could be {best} or {rival}. Name the right "
                "folder by adding ::IMAGE_DIR, or remove one of the two."
            )
    return best


def _fit(file: Path, stated: list[str], label_file: Path) -> tuple[int, ...]:
    """Return the evidence that a file is the one that is meant, the weightiest first."""
    matches = map(operator.eq, reversed(file.parts), reversed(stated))
    shared_ending = list(takewhile(bool, matches))
    folders = file.parent.parts
    label_folders = label_file.parent.parts
    same_split = split_of_path(folders) == split_of_path([*label_folders, label_file.stem])
    return (
        len(shared_ending),
        stated[-1].startswith(file.stem),
        folders == label_folders,
        len(set(folders) & set(label_folders)),
        same_split,
        not any(map(_DERIVED_FOLDER.search, set(folders) - set(label_folders))),
        any(map(_IMAGE_FOLDER.search, set(folders) - set(label_folders))),
        -len(folders),
    )
