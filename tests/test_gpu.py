"""What only a GPU can show: the kernels, the graphs and NCCL, each against the plain way."""

import copy
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torchvision
from helpers import everywhere, pipeline, read, tiny_model
from test_families import FAMILIES
from test_fast_way import assert_agree, assert_runs_agree, losses_and_gradients

from detbench import Predictor
from detbench.engine.accelerate import Effort
from detbench.engine.graphs import CudaRecorder, Graphed
from detbench.engine.objective import compute_terms
from detbench.ops import kernels
from detbench.ops.ways import FAST, PLAIN

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")
STRICT = {"MODEL.DEVICE": "cuda", "DTYPE": "float32"}


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr("detbench.engine.setup.choose_effort", lambda *_: Effort(False, True))


@pytest.mark.parametrize("size", [7, 14])
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)]
)
def test_roi_align_is_torchvisions(dtype, error, size):
    image = torch.randn(1, 256, 50, 84, device=GPU).to(dtype).double().requires_grad_()
    # From inside one pixel to beyond the map.
    extent = 100 ** torch.rand(300, 2, device=GPU) / 1.1
    corner = torch.rand(300, 2, device=GPU) * 70 - 10
    boxes = torch.cat([corner, corner + extent], 1).double() + 0.5
    expected = torchvision.ops.roi_align(image, [boxes], size, 1.0, 2, aligned=True)
    maps = torch.tensor([[0, 50, 84]] * 300, device=GPU)
    table = image[0].flatten(1).T.to(dtype)
    (found,) = kernels.pool(table, [torch.cat([corner, extent], 1)], [maps], [size], [2])
    found = found.permute(0, 3, 1, 2)
    probe = torch.randn_like(found)
    gradients = [torch.autograd.grad(x, image, probe.to(x))[0] for x in (found, expected)]
    for ours, theirs in ((found, expected), gradients):
        assert (ours - theirs).norm() < error * theirs.norm()


@pytest.mark.parametrize(
    "settings",
    [{}, everywhere("BN"), everywhere("GN"), *(x for k, (x, _) in FAMILIES.items() if k != "TTA")],
)
def test_a_replay_on_a_new_batch_gives_the_plain_result(settings, shapes):
    settings = settings | {"MODEL.RETINANET.NUM_CLASSES": 4}
    (planner, make), fast = pipeline(shapes, settings), tiny_model(settings).to(GPU)
    first, second = (make(x._replace(slots=8)).to(GPU) for x in islice(planner.plans(), 2))
    forward = partial(compute_terms, fast, way=FAST)
    graphed = Graphed(forward, list(fast.parameters()), first, CudaRecorder())
    plain = copy.deepcopy(fast)
    assert_agree(
        losses_and_gradients(fast, graphed, second),
        losses_and_gradients(plain, partial(compute_terms, plain, way=PLAIN), second),
    )


def assert_trains_as_the_plain_way(train, settings, root):
    settings = settings | STRICT | {"SOLVER.BASE_LR": 0}  # Momentum still gathers every gradient.
    printed = train(settings | {"ACCELERATE": "on", "OUTPUT_DIR": root / "fast"})
    assert "in CUDA graphs" in printed.out and "plain way" not in printed.err
    train(settings | {"ACCELERATE": "off", "OUTPUT_DIR": root / "plain"})
    assert_runs_agree(root)


def test_compiled_and_captured(train, tmp_path):
    settings = everywhere("SyncBN") | {"MODEL.RESNETS.NORM_FUNC": "FrozenBN"}
    assert_trains_as_the_plain_way(train, settings, tmp_path)


@pytest.mark.parametrize("under_ddp", [False, True])
def test_graphs_that_share_memory_take_turns_and_accumulate(under_ddp, uncompiled, train, tmp_path):
    settings = {
        "INPUT.MIN_SIZE_TRAIN": (32, 64, 96),
        "SOLVER.ACCUMULATION_STEPS": 2,
        "SOLVER.MAX_ITER": 24,
        "SOLVER.LOG_PERIOD": 12,  # so that the host runs ahead
        "DATALOADER.NUM_WORKERS": 2,
        "DATALOADER.CANVASES": 3,
    }
    if under_ddp:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_trains_as_the_plain_way(train, settings, tmp_path)
    finally:
        if under_ddp:
            dist.destroy_process_group()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_learns_and_resumes(dtype, uncompiled, train, folder):
    settings = {"MODEL.DEVICE": "cuda", "DTYPE": dtype, "MODEL.RESNETS.NORM_FUNC": "BN"}
    settings |= {"ACCELERATE": "on", "SOLVER.BASE_LR": 0.01, "SOLVER.LOG_PERIOD": 20}
    train(settings | {"SOLVER.MAX_ITER": 40})
    assert "Resuming" in train(settings | {"SOLVER.MAX_ITER": 300}, test=True).out
    assert read(folder / "inference/shapes/metrics.json")["segm"]["AP50"] > 0.1


def test_it_detects_what_a_cpu_does(train, shapes, folder):
    train({"MODEL.RESNETS.NORM_FUNC": "BN", "SOLVER.MAX_ITER": 30, "SOLVER.BASE_LR": 0.01})
    ours, theirs = (
        Predictor(folder, threshold=0.05, overrides=x)(shapes.with_suffix(""))
        for x in (STRICT, {"MODEL.DEVICE": "cpu"})
    )
    assert sum(x.masks.sum() for x in theirs) > 0
    for found, expected in zip(ours, theirs, strict=True):
        assert found.boxes == pytest.approx(expected.boxes, abs=0.1)
        assert found.scores == pytest.approx(expected.scores, abs=1e-3)
        assert (found.masks != expected.masks).sum() <= 1e-2 * expected.masks.sum()
