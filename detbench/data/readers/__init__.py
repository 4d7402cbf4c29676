"""Readers translate an annotation format into COCO records.

To add a format, write a `Reader` in a module of this package, and list it in `READERS` below:

    from detbench.data.annotations.records import CocoRecords
    from detbench.data.sources.catalog import Location

    def read_yolo(location: Location) -> CocoRecords | None:
        if location.file.suffix != ".yaml":
            return None
        ...
        return CocoRecords.from_dicts(
            location.file,
            images=[{"id": 1, "file_name": "images/a.jpg", "height": 480, "width": 640}],
            categories=[{"id": 0, "name": "cat"}],
            annotations=[
                {
                    "id": 1,
                    "image_id": 1,
                    "category_id": 0,
                    "bbox": [10, 20, 30, 40],  # x, y, width and height, in pixels
                    "area": 600,
                    "segmentation": [[10, 20, 40, 20, 40, 60]],  # polygons or an RLE; optional
                }
            ],
        )

`location.file` is the file that the user named, as in `DATASETS.TRAIN FILE` or `FILE::IMAGE_DIR`.
It may have any suffix, but `catalog.locate` refuses a folder. Each `file_name` is looked for in
IMAGE_DIR, or else beside the file. Values have the types that `json.load` gives, so no arrays.

A reader only translates, and raises `InputError` for a file that it cannot parse. All checks and
repairs come afterwards, and are the same for every format.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from detbench.data.annotations.records import CocoRecords
from detbench.data.annotations.repair import build_annotations
from detbench.data.annotations.table import Annotations
from detbench.data.readers.coco import read_coco
from detbench.data.sources.catalog import Location
from detbench.files import too_large_for_memory

Reader = Callable[[Location], CocoRecords | None]
"""Returns None for data in another format."""

READERS: tuple[Reader, ...] = ()
"""The readers of other formats than COCO's, tried in order.

What none of them recognises goes to `read_coco`, which explains why a file is unreadable.
"""


def read_annotations(location: Location, fields: tuple[str, ...] = ()) -> Annotations:
    """Read, check and repair a data set's labels.

    Args:
        fields: further numbers to read from each annotation; see `DATASETS.OBJECT_FIELDS`.
    """
    with _garbage_collection_paused():
        try:
            return build_annotations(_read_records(location), fields)
        except MemoryError:
            raise too_large_for_memory(location.file, "annotation file") from None


def _read_records(location: Location) -> CocoRecords:
    for reader in READERS:
        records = reader(location)
        if records is not None:
            return records
    return read_coco(location)


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pause the collector, which would scan millions of new records again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
