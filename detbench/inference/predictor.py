"""`Predictor`: from a checkpoint alone to the objects in files, folders and arrays."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from detbench.assembly.standalone import load_standalone
from detbench.data.images.decode import examine_image, read_image
from detbench.data.images.resize import Pixels
from detbench.inference.build import build_pipeline
from detbench.inference.prediction import Prediction
from detbench.inference.sources import Source, list_images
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
        self._detector = build_pipeline(cfg, model)

    def __call__(self, *sources: Source | Iterable[Source]) -> list[Prediction]:
        """Predict on files, folders, PIL images and [H, W, 3] uint8 RGB arrays: one result each."""
        return [self._predict(source) for source in list_images(sources)]

    def _predict(self, source: str | Pixels) -> Prediction:
        if isinstance(source, str):
            examine_image(Path(source), None, decode=False)
            file, pixels = source, read_image(Path(source))
        else:
            file, pixels = None, source
        (found,) = self._detector(self._detector.resizer([pixels]))
        found = [x for x in found if x.label <= len(self.classes)]
        names, size = [self.classes[x.label - 1] for x in found], pixels.shape[:2]
        return Prediction(file, size, names, found, None if file else pixels)
