"""`Predictor`: from a checkpoint alone to the objects in files, folders and arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from detbench.assembly.standalone import load_standalone
from detbench.console import log
from detbench.data.images.decode import read_image
from detbench.data.images.resize import Pixels
from detbench.inference.build import build_pipeline, build_resizer
from detbench.inference.pipeline import Instance
from detbench.inference.prediction import Prediction
from detbench.inference.sources import Source, list_images
from detbench.inference.tiles.advice import shrinking_advice
from detbench.inference.tiles.detector import TiledDetector
from detbench.modeling.packing import pack_weights
from detbench.runtime.device import choose_device


class Predictor:
    """Finds objects with a trained model.

    Args:
        checkpoint: a file that training or `detbench export` wrote, or a run's folder.
        threshold: keep the objects that score at least this.
        config: needed only for a checkpoint that holds none, such as maskrcnn-benchmark's.
        overrides: config keys to change, as for `load_config`; `MODEL.DEVICE`, for one.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        *,
        threshold: float = 0.5,
        config: str | os.PathLike[str] | None = None,
        overrides: Iterable[Any] | Mapping[str, Any] = (),
    ) -> None:
        cfg, model, self.classes = load_standalone(checkpoint, config, overrides, threshold)
        model.to(choose_device(cfg.MODEL.DEVICE))
        pack_weights(model)
        self._pipeline = build_pipeline(cfg, model)
        self._bit_depth = cfg.INPUT.BIT_DEPTH
        self._tile_size = cfg.TEST.TILE_SIZE
        self._tiled = TiledDetector(self._pipeline, self._tile_size, cfg.TEST.IMS_PER_BATCH)
        self._resizer = build_resizer(cfg)
        self._expected_scale = cfg.TEST.EXPECTED_SCALE
        self._has_warned = False

    def __call__(self, *sources: Source | Iterable[Source]) -> list[Prediction]:
        """Predict on files, folders, PIL images and [H, W, 3] uint8 RGB arrays: one result each."""
        return list(self.stream(*sources))

    def stream(self, *sources: Source | Iterable[Source]) -> Iterator[Prediction]:
        """Yield the predictions that a call would return, one at a time.

        An image is read only when its prediction is asked for, so a source may be endless, as a
        camera's frames are. A bad source raises its error when the stream reaches it.
        """
        for image in list_images(sources, self._bit_depth):
            yield self._predict(image)

    def _predict(self, image: str | Pixels) -> Prediction:
        if isinstance(image, str):
            file = image
            pixels = read_image(Path(file), bit_depth=self._bit_depth)
        else:
            file = None
            pixels = image
        self._warn_if_shrunk(file or "An image", pixels)
        instances = self._detect(pixels)
        return Prediction(
            file=file,
            size=pixels.shape[:2],
            names=[self.classes[instance.label - 1] for instance in instances],
            _instances=instances,
            _pixels=pixels if file is None else None,
            _bit_depth=self._bit_depth,
            _tile_size=self._tile_size,
        )

    def _detect(self, pixels: Pixels) -> list[Instance]:
        if self._tile_size:
            return self._tiled(pixels)
        (instances,) = self._pipeline(self._pipeline.resizer([pixels]))
        return instances

    def _warn_if_shrunk(self, name: str, pixels: Pixels) -> None:
        advice = shrinking_advice(pixels.shape[:2], self._resizer, self._expected_scale)
        if advice and not self._has_warned:
            log.warning(f"{name} {advice}")
            self._has_warned = True
