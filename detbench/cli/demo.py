"""`detbench demo`."""

import argparse
from pathlib import Path

import detbench
from detbench.cli.arguments import add_overrides

_PICTURES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)


def run(args: argparse.Namespace) -> None:
    from detbench.assembly.resolve import resolve
    from detbench.config.node import Config
    from detbench.data.shapes import draw_shapes
    from detbench.runs.folder import make_output_dir
    from detbench.runtime.device import choose_device

    def load(*settings: str) -> Config:
        return detbench.load_config("demo/shapes.yaml", [*settings, *args.overrides])

    cfg = resolve(load())
    choose_device(cfg.MODEL.DEVICE)  # Wrong input must fail before anything is drawn.
    folder = make_output_dir(Path(cfg.OUTPUT_DIR))
    train = draw_shapes(folder / "shapes" / "train.json", 400, seed=0)
    val = draw_shapes(folder / "shapes" / "val.json", 60, seed=1)
    cfg = load("DATASETS.TRAIN", str(train), "DATASETS.TEST", str(val))
    detbench.train(cfg)
    own = {name: cfg.at(name) for name in ("MODEL.DEVICE", "PLUGINS")}
    predictor = detbench.Predictor(folder / "model_final.pth", overrides=own)
    pictures = folder / "predictions"
    pictures.mkdir(exist_ok=True)
    for file in sorted(val.with_suffix("").iterdir())[:_PICTURES]:
        predictor(file)[0].draw().save(pictures / f"{file.stem}.png")
    print(f"Pictures of the predictions are in {pictures}. See {folder / 'report.html'} too.")
