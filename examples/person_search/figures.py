"""Draws people to train on and to search for, and measures how well a model finds them again.

    python examples/person_search/figures.py draw
    detbench train --config examples/person_search/config.yaml
    python examples/person_search/figures.py search

An identity is a hat's and a shoe's colour. The coat, which is most of a figure, changes each time.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_convert, box_iou

from detbench import Predictor


def draw(file: Path, images: int, identities: int, *, strangers: float, seed: int) -> None:
    random, tree = np.random.default_rng(seed), {"images": [], "annotations": []}
    looks = random.integers(70, 256, (identities, 2, 3))
    file.with_suffix("").mkdir(parents=True, exist_ok=True)
    for image in range(images):
        pixels = random.integers(0, 50, (64, 96, 3), np.uint8)
        for column in range(3):
            width, height = int(random.integers(18, 24)), int(random.integers(38, 50))
            x, y = 32 * column + int(random.integers(32 - width)), int(random.integers(64 - height))
            identity = -1 if random.random() < strangers else int(random.integers(identities))
            hat, shoes = looks[identity] if identity >= 0 else random.integers(70, 256, (2, 3))
            figure = pixels[y : y + height, x : x + width]
            figure[:], figure[:10], figure[-10:] = random.integers(70, 256, 3), hat, shoes
            record = {
                "image_id": image,
                "category_id": 1,
                "bbox": [x, y, width, height],
                "area": width * height,
            }
            tree["annotations"].append(record | {"id": 3 * image + column, "identity": identity})
        Image.fromarray(pixels).save(file.with_suffix("") / f"{image}.png")
        tree["images"].append({"id": image, "file_name": f"{image}.png", "width": 96, "height": 64})
    file.write_text(json.dumps(tree | {"categories": [{"id": 1, "name": "person"}]}))


def search(checkpoint: Path, gallery: Path) -> float:
    """Return the mAP of looking up each person in the other images. A missed one scores 0."""
    predictor = Predictor(
        checkpoint, threshold=0.3, overrides={"PLUGINS": Path(__file__).with_name("reid.py")}
    )
    people, rows = json.loads(gallery.read_text())["annotations"], []
    for image in sorted({x["image_id"] for x in people}):
        own = [x for x in people if x["image_id"] == image]
        (found,) = predictor(gallery.with_suffix("") / f"{image}.png")
        truth = box_convert(torch.tensor([x["bbox"] for x in own]), "xywh", "xyxy")
        overlaps, claimed = box_iou(torch.from_numpy(found.boxes), truth), set()
        for i, (overlap, index) in enumerate(
            zip(*map(torch.Tensor.tolist, overlaps.max(1)), strict=True)
        ):
            hit = overlap >= 0.5 and index not in claimed
            claimed |= {index} if hit else set()
            rows.append(
                (image, own[index]["identity"] if hit else -1, found.extras["embedding"][i])
            )
    images, identities, embeddings = map(np.array, zip(*rows, strict=True))
    total = 0.0
    for image, identity, query in (row for row in rows if row[1] >= 0):
        others = images != image
        hits = (identities[others] == identity)[np.argsort(-embeddings[others] @ query)]
        wanted = sum(x["identity"] == identity and x["image_id"] != image for x in people)
        total += (hits.cumsum() / np.arange(1, len(hits) + 1))[hits].sum() / max(wanted, 1)
    return total / len(people)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=("draw", "search"))
    parser.add_argument("checkpoint", nargs="?", type=Path, default=Path("runs/person_search"))
    args, folder = parser.parse_args(), Path("runs/figures")
    if args.action == "draw":
        draw(folder / "train.json", 400, 30, strangers=0.2, seed=0)
        draw(folder / "gallery.json", 40, 20, strangers=0, seed=1)  # None of them is trained on.
    else:
        print(f"mAP {100 * search(args.checkpoint, folder / 'gallery.json'):.1f}")


if __name__ == "__main__":
    main()
