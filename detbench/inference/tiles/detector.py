"""`TiledDetector`: finds the objects of one image, tile by tile."""

import copy
from dataclasses import replace

from detbench.console import log
from detbench.data.images.resize import Pixels
from detbench.data.tiles.grid import tile_grid
from detbench.inference.pipeline import InferencePipeline, Instance
from detbench.inference.tiles.joining import join_tiles

# A part of an object may score far less than the rest, so the threshold waits until after joining.
_MIN_PIECE_SCORE = 0.05
_CONFIDENT_SCORE = 0.5  # If a full tile's last detection has this, objects are probably lost.


class TiledDetector:
    """Runs a pipeline on batches of overlapping tiles, and joins what their borders cut.

    The model's limit on detections holds for each tile. The image has none.
    """

    def __init__(self, pipeline: InferencePipeline, tile_size: int, max_batch_size: int) -> None:
        self._postprocessor = pipeline.model.postprocessor
        model = copy.copy(pipeline.model)  # It shares the layers.
        min_score = min(self._postprocessor.min_score, _MIN_PIECE_SCORE)
        model.postprocessor = replace(self._postprocessor, min_score=min_score)
        self._pipeline = replace(pipeline, model=model)
        self._tile_size = tile_size
        self._max_batch_size = max_batch_size
        self._has_warned = False

    def __call__(self, pixels: Pixels) -> list[Instance]:
        """Return an image's objects, best first."""
        pipeline = self._pipeline
        size = (pixels.shape[0], pixels.shape[1])
        tiles = tile_grid(size, self._tile_size)
        canvas = pipeline.resizer.canvas(tiles[0].size)
        batch_size = pipeline.batch_size(canvas, self._max_batch_size)
        found: list[list[Instance]] = []
        for start in range(0, len(tiles), batch_size):
            batch = [tile.of(pixels) for tile in tiles[start : start + batch_size]]
            found += pipeline(pipeline.resizer(batch))
        self._warn_of_full_tiles(found)
        objects = join_tiles(tiles, found, self._postprocessor.nms_threshold)
        return [instance for instance in objects if instance.score > self._postprocessor.min_score]

    def _warn_of_full_tiles(self, found: list[list[Instance]]) -> None:
        limit = self._postprocessor.per_image
        last_scores = [instances[-1].score for instances in found if len(instances) == limit]
        if self._has_warned or max(last_scores, default=0) < _CONFIDENT_SCORE:
            return
        self._has_warned = True
        log.warning(
            f"A tile has reached the limit of {limit} detections, so it probably has more objects. "
            "Raise MODEL.ROI_HEADS.DETECTIONS_PER_IMG, and keep MODEL.RPN's TOP_N_TEST keys well "
            "above it; for RetinaNet, raise TEST.DETECTIONS_PER_IMG."
        )
