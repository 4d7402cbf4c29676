"""`detbench demo`: draws a data set, trains on it, and saves pictures of the predictions."""

from pathlib import Path

from detbench.assembly.resolve import resolve
from detbench.config.load import load_config
from detbench.data.shapes import draw_shapes
from detbench.inference.predictor import Predictor
from detbench.runs.checkpoint import FINAL
from detbench.runs.folder import make_output_dir
from detbench.runtime.device import choose_device
from detbench.workflows.train import train

_RECIPE = "demo/shapes.yaml"
_TRAIN_IMAGES = 400
_TEST_IMAGES = 60
_PICTURES = 8


def run_demo(overrides: list[str]) -> Path:
    """Run the demo, and return the folder of its pictures, which lies in the run's folder."""
    cfg = resolve(load_config(_RECIPE, overrides))
    choose_device(cfg.MODEL.DEVICE)  # Wrong input must fail before anything is drawn.
    folder = make_output_dir(Path(cfg.OUTPUT_DIR))
    train_file = draw_shapes(folder / "shapes" / "train.json", _TRAIN_IMAGES, seed=0)
    test_file = draw_shapes(folder / "shapes" / "val.json", _TEST_IMAGES, seed=1)
    data = ["DATASETS.TRAIN", str(train_file), "DATASETS.TEST", str(test_file)]
    cfg = load_config(_RECIPE, [*data, *overrides])
    train(cfg)

    # A checkpoint does not pass these two keys on.
    settings = {"MODEL.DEVICE": cfg.MODEL.DEVICE, "PLUGINS": cfg.PLUGINS}
    predictor = Predictor(folder / FINAL, overrides=settings)
    pictures = folder / "predictions"
    pictures.mkdir(exist_ok=True)
    test_images = sorted(test_file.with_suffix("").iterdir())
    for image in test_images[:_PICTURES]:
        (prediction,) = predictor(image)
        prediction.draw().save(pictures / f"{image.stem}.png")
    return pictures
