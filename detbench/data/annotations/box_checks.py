"""Judges a file's boxes and crowd flags as a whole, once the images' sizes are known."""

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from detbench.data.annotations.table import Annotations
from detbench.errors import InputError

Boxes = NDArray[np.float64]
_COCO = "COCO's are [x, y, width, height] in pixels"
_SAMPLE = 200  # masks that are compared with their boxes to tell the boxes' form
_MANY_CROWDS = 0.25


def clipped_boxes(data: Annotations) -> Boxes:
    """Return [M, 4] xyxy boxes within their images. One of unknown size has no far edges."""
    limits = np.where(data.sizes > 0, data.sizes, np.inf)[data.image_of_object, ::-1]
    corners = np.hstack([data.boxes[:, :2], data.boxes[:, :2] + data.boxes[:, 2:]])
    return corners.clip(0, np.tile(limits, 2))


def usable_boxes(data: Annotations) -> NDArray[np.bool_]:
    boxes = clipped_boxes(data)
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def check_boxes(data: Annotations) -> None:
    """Refuse boxes that cannot be meant as they stand, and note those that are repaired."""
    if not len(data.boxes):
        return
    misfits = data.masks.drop_misfits(data.sizes[data.image_of_object])
    data.note("a mask has another size than its image; only the box is used", misfits)
    clipped, sides = clipped_boxes(data), data.boxes[:, 2:]
    inside, usable = clipped[:, 2:] - clipped[:, :2], usable_boxes(data)
    if data.boxes.max() <= 1 and usable.any():
        raise InputError(
            f"No box in {data.path} has a coordinate above 1. They seem to be fractions of the "
            f"image's size; {_COCO}. Convert them."
        )
    if form := _other_form(data, overshooting=int((inside < 0.9 * sides).any(1).sum())):
        raise InputError(f"The boxes in {data.path} seem to be {form}; {_COCO}. Convert them.")
    lost = ~usable | (inside.prod(1) < sides.prod(1) / 2)
    if lost.mean() > 0.5:
        height, width = data.size(data.image_of_object[lost.argmax()])
        raise InputError(
            f"{lost.sum()} of the {len(lost)} boxes in {data.path} are empty or lie mostly outside "
            f"their image, such as {data.boxes[lost][0].round(1).tolist()} in one of "
            f"{width}x{height}. Either the images' sizes or the boxes are wrong; {_COCO}."
        )
    data.note("a box is flat, inverted or outside its image, and is not trained on", ~usable)
    overshoot = (sides - inside).max(1) > 0.5
    data.note("a box reaches past its image, and is clipped for training", usable & overshoot)


def _other_form(data: Annotations, overshooting: int) -> str | None:
    """Masks show what the boxes should be. Without masks, only corners can be told."""
    corners, masked = "[x1, y1, x2, y2]", np.flatnonzero(data.masks.present())
    if not len(masked):
        near, far = data.boxes[:, :2], data.boxes[:, 2:]
        fit = (near < far).all() and (far <= data.sizes[data.image_of_object, ::-1] + 1).all()
        return corners if fit and overshooting >= max(3, len(far) / 4) else None
    masked = masked[:: -(-len(masked) // _SAMPLE)]
    near, far = data.boxes[masked, :2], data.boxes[masked, 2:]
    readings = {
        "": (near, far),
        corners: (near, far - near),
        "[centre x, centre y, width, height]": (near - far / 2, far),
        "[y, x, height, width]": (near[:, ::-1], far[:, ::-1]),
    }
    overlaps = {k: overlaps_with_masks(data, masked, np.hstack(x)) for k, x in readings.items()}
    fits = {form: np.median(values) for form, values in overlaps.items()}
    best = max(fits, key=lambda form: fits[form])
    if fits[best] < 0.1 and len(masked) > 2 and overshooting < len(data.boxes) / 2:
        raise InputError(
            f"The masks in {data.path} do not lie on their boxes, as if on another scale. Both "
            "must be in pixels of the image."
        )
    return best if fits[best] > 0.9 and fits[""] < 0.75 else None


def overlaps_with_masks(data: Annotations, objects: NDArray[np.int64], boxes: Boxes) -> Boxes:
    """Return the IoU of each xywh box with the extent of its object's mask."""
    extents = np.array([data.masks.extent(index) for index in objects]).reshape(-1, 4)
    extents[:, 2:] -= extents[:, :2]
    pairs = zip(boxes[:, None], extents[:, None], strict=True)
    return np.array([coco_mask.iou(a, b, [0])[0][0] for a, b in pairs])


def check_crowds(data: Annotations, *, as_objects: bool) -> None:
    """Some tools, CVAT for one, set `iscrowd` on every mask that was painted with a brush."""
    masks, crowd = data.masks.present(), data.crowd
    if as_objects:
        data.note("a crowd is treated as an object", crowd)
        crowd[:] = False
    elif crowd.sum() > _MANY_CROWDS * (masks.sum() if (crowd & masks).any() else len(crowd)):
        share = "all masks" if masks.any() and crowd[masks].all() else "many objects"
        data.note(
            f"{share} are flagged as crowds (iscrowd), which are neither trained on nor scored. If "
            "they are single objects, set DATASETS.CROWDS_AS_OBJECTS True",
            crowd,
        )
