"""`detbench demo`."""

import argparse
from pathlib import Path

import detbench
from detbench.cli.arguments import add_overrides

_PICTURES, _LEAST_SCORE = 8, 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    from detbench.config.node import Config
    from detbench.config.resolve import resolve
    from detbench.data.dataset import open_datasets
    from detbench.data.shapes import draw_shapes
    from detbench.engine.device import choose_device
    from detbench.engine.folder import make_output_dir
    from detbench.report.drawing import draw_results

    def load(*settings: str) -> Config:
        return detbench.load_config("demo/shapes.yaml", [*settings, *args.overrides])

    cfg = resolve(load())
    choose_device(cfg.MODEL.DEVICE)  # Wrong input must fail before anything is drawn.
    folder = make_output_dir(Path(cfg.OUTPUT_DIR))
    train = draw_shapes(folder / "shapes" / "train.json", 400, seed=0)
    val = draw_shapes(folder / "shapes" / "val.json", 60, seed=1)
    cfg = load("DATASETS.TRAIN", str(train), "DATASETS.TEST", str(val))
    detbench.train(cfg)
    dataset = open_datasets(cfg.DATASETS.TEST)[0]
    results = folder / "inference" / dataset.name
    draw_results(
        dataset, results, folder / "predictions", images=_PICTURES, least_score=_LEAST_SCORE
    )
    print(f"Pictures of the predictions are in {folder / 'predictions'}")
