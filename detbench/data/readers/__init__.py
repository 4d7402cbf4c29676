"""Readers turn an annotation format into COCO records, to which all checks then apply."""

from collections.abc import Callable

from detbench.data.annotations.repair import build_annotations
from detbench.data.annotations.table import Annotations, CocoRecords
from detbench.data.catalog import Location
from detbench.data.readers.coco import read_coco, without_gc

Reader = Callable[[Location], CocoRecords | None]
"""Returns None for data in another format."""

READERS: tuple[Reader, ...] = ()
"""Tried in order. Whatever none of them knows is read as COCO, or refused as such."""


@without_gc()
def read_annotations(location: Location, fields: tuple[str, ...] = ()) -> Annotations:
    """Read, check and repair a data set's labels. `fields` are further numbers of each object."""
    for reader in READERS:
        if records := reader(location):
            return build_annotations(records, fields)
    return build_annotations(read_coco(location), fields)
