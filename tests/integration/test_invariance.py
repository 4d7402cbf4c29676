"""A config means the same on any number of processes. These are real ones, over gloo."""

import socket

import pytest
import torch
from support.families import LEAN, LEAN_VIT, MODERN
from support.helpers import (
    TINY,
    TRAIN_NET,
    everywhere,
    logged,
    on_ranks,
    pipeline,
    read,
    saved,
    tiny_model,
    words,
    write,
)
from support.processes import Job

from detbench.cli import main
from detbench.data.shapes import draw_shapes

pytestmark = pytest.mark.slow

AUGMENTED = {
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 2,
    "INPUT.MIN_SIZE_TRAIN": (64, 96),
    "INPUT.BRIGHTNESS": 0.2,
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.005,
}
VARIANTS = {
    "FrozenBN": {},
    "SyncBN": everywhere("SyncBN"),
    "accumulated": {"SOLVER.IMS_PER_BATCH": 8, "SOLVER.ACCUMULATION_STEPS": 2},
    # AdamW's first update is the gradient's sign, so rounding alone sets a second step apart.
    "modern": MODERN | everywhere("GN") | {"SOLVER.MAX_ITER": 1},
    "lean": LEAN | everywhere("SyncBN") | {"SOLVER.MAX_ITER": 1},
    "lean, frozen": LEAN_VIT | {"SOLVER.MAX_ITER": 1},
    "canvases": {"DATALOADER.CANVASES": 2, "DATALOADER.NUM_WORKERS": 1},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Train and test the same things on 1 to 4 ranks, and return the folder that holds them."""
    root = tmp_path_factory.mktemp("ranks")
    data = read(draw_shapes(root / "wide.json", 6, seed=0, size=(64, 96)))
    other = read(draw_shapes(root / "square.json", 7, seed=1, size=(64, 70)))
    for image in data["images"]:
        image["file_name"] = f"wide/{image['file_name']}"
    data["images"] += [
        x | {"id": x["id"] + 6, "file_name": f"square/{x['file_name']}"} for x in other["images"]
    ]
    # The second half has no objects, so some ranks get none.
    file = write(root / "mixed.json", data)

    def command(verb, name, settings):
        paths = {"DATASETS.TRAIN": file, "DATASETS.TEST": file, "OUTPUT_DIR": root / name}
        return [verb, "--config", str(TINY), *words(paths | AUGMENTED | settings)]

    bn = {"MODEL.RESNETS.NORM_FUNC": "BN"}
    assert (
        main(command("train", "model", bn | {"SOLVER.MAX_ITER": 30, "SOLVER.BASE_LR": 0.01})) == 0
    )
    straight = everywhere("SyncBN") | {
        "SOLVER.IMS_PER_BATCH": 6,
        "SOLVER.MAX_ITER": 4,
        "SOLVER.LR_DECAY": "step",
    }
    for ranks in (1, 2, 3, 4):
        commands = {}
        if ranks != 3:
            commands |= {k: command("train", f"{k} {ranks}", x) for k, x in VARIANTS.items()}
        if ranks != 4:
            for size in (1, 4):
                settings = {
                    "MODEL.WEIGHT": root / "model/model_final.pth",
                    "TEST.IMS_PER_BATCH": size * ranks,
                }
                commands[f"test {size}"] = command("test", f"test {size} {ranks}", settings)
            commands["straight"] = command("train", f"straight {ranks}", straight)
            for name, steps in (("half", 2), ("rest", 4)):
                commands[name] = command(
                    "train", f"resumed {ranks}", straight | {"SOLVER.MAX_ITER": steps}
                )
            commands["moved"] = command("train", "moved", straight | {"SOLVER.MAX_ITER": 1 + ranks})
        if ranks == 2:
            commands["BN"] = command("train", "BN", bn | {"SOLVER.MAX_ITER": 6})
        statuses = (
            on_ranks(ranks, commands, root)
            if ranks > 1
            else {k: main(x) for k, x in commands.items()}
        )
        assert not any(statuses.values()), statuses
    assert main(command("test", "BN again", {"MODEL.WEIGHT": root / "BN/model_final.pth"})) == 0
    return root


def assert_same_detections(ours, theirs):
    ours, theirs = (read(x / "inference/mixed/bbox.json") for x in (ours, theirs))
    assert {x["image_id"] for x in theirs} == set(range(1, 14))
    assert [(x["image_id"], x["category_id"]) for x in ours] == [
        (x["image_id"], x["category_id"]) for x in theirs
    ]
    for a, b in zip(ours, theirs, strict=True):
        assert [a["score"], *a["bbox"]] == pytest.approx([b["score"], *b["bbox"]], abs=1e-3)


def test_ranks_do_not_change_a_run(runs):
    # One test, because the runs behind it take a minute, and each test process would repeat them.
    for name in VARIANTS:
        for ranks in (2, 4):
            ours, alone = (logged(runs / f"{name} {n}")[0] for n in (ranks, 1))
            for key in (key for key in alone if key.startswith(("loss", "grad_norm", "proposal"))):
                assert ours[key] == pytest.approx(alone[key], rel=1e-3), (name, ranks, key)

    for variant, kind in (("modern", "exp_avg"), ("lean, frozen", "muon_momentum")):
        ours, alone = (saved(runs / f"{variant} {ranks}")["optimizer"][kind] for ranks in (2, 1))
        for name, moment in alone.items():
            assert (ours[name] - moment).norm() <= 1e-3 * moment.norm() + 1e-7

    for size in (1, 4):
        for ranks in (1, 2, 3):
            assert_same_detections(runs / f"test {size} {ranks}", runs / "model")
    assert_same_detections(runs / "BN again", runs / "BN")  # Plain BN evaluates what it saves.

    for ranks in (1, 2, 3):
        resumed, straight = (
            saved(runs / f"{name} {ranks}")["model"] for name in ("resumed", "straight")
        )
        torch.testing.assert_close(resumed, straight, atol=0, rtol=0)
    moved, straight = ([x["loss"] for x in logged(runs / name)] for name in ("moved", "straight 1"))
    assert moved == pytest.approx(straight, rel=1e-2)  # It went from 1 rank to 2, and on to 3.


def test_accumulation_averages_parts_that_are_normalised_by_themselves(train, shapes, folder):
    settings = {"SOLVER.IMS_PER_BATCH": 4, "SOLVER.MAX_ITER": 1, "SOLVER.WEIGHT_DECAY": 0}
    train(settings | {"SOLVER.ACCUMULATION_STEPS": 2})
    (sampler, make), model = pipeline(shapes, settings), tiny_model()
    plan = next(sampler.plans())
    halves = [
        model(make(plan._replace(samples=views))) for views in (plan.samples[:2], plan.samples[2:])
    ]
    loss = (
        sum(
            x.total / x.count
            for terms in halves
            for name, x in terms.items()
            if name.startswith("loss_")
        )
        / 2
    )
    loss.backward()
    assert logged(folder)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(
        saved(folder)["optimizer"]["momentum"], {k: x.grad for k, x in model.named_parameters()}
    )


def test_two_torchrun_nodes_train_and_evaluate(arguments, folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = [
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={probe.getsockname()[1]}",
        ]
    first, second = (
        Job(
            [
                "-m",
                "torch.distributed.run",
                *meeting,
                f"--node-rank={node}",
                TRAIN_NET,
                *arguments(),
            ],
            tmp_path,
        )
        for node in (0, 1)
    )
    with first, second:
        assert (first.end(), second.end()) == (0, 0), first.output + second.output
    assert "on 2 x cpu" in first.output
    assert "detbench INFO" not in second.output
    assert "segm" in read(folder / "inference/shapes/metrics.json")


def test_two_jobs_start_side_by_side(arguments, tmp_path):
    first, second = (
        Job([TRAIN_NET, "--nproc", 2, *arguments({"OUTPUT_DIR": tmp_path / name})], tmp_path)
        for name in "ab"
    )
    with first, second:
        assert (first.end(), second.end()) == (0, 0), first.output + second.output
    assert "Warning" not in first.output
    torch.testing.assert_close(
        saved(tmp_path / "a")["model"], saved(tmp_path / "b")["model"], atol=0, rtol=0
    )


def test_a_batch_that_does_not_divide_names_the_nearest_that_do(train):
    assert (
        "Use 6 or 9"
        in train({"SOLVER.IMS_PER_BATCH": 8, "SOLVER.ACCUMULATION_STEPS": 3}, status=2).err
    )
