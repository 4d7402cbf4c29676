"""The fast way must compute what the plain way does, or not be used."""

import copy
from functools import partial

import pytest
import torch
from helpers import everywhere, first_batch, logged, pipeline, saved, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detbench.engine import accelerate, costs
from detbench.engine.accelerate import Effort, choose_effort
from detbench.engine.graphs import Graphed
from detbench.engine.objective import Objective, compute_terms, shape_of
from detbench.engine.solver import build_solver
from detbench.engine.step import Step
from detbench.ops import roi_align
from detbench.ops.ways import FAST, PLAIN, Way

LIVE_NORMS = everywhere("BN")
TORCHVISION = Way(PLAIN.nms, roi_align.roi_align_by_level, PLAIN.rows)


def losses_and_gradients(model, forward, batch):
    terms = forward(batch)
    gradients = torch.autograd.grad(terms.loss(terms.counts), list(model.parameters()))
    return terms.totals, terms.counts, gradients, dict(model.named_buffers())


def assert_agree(fast, plain):
    torch.testing.assert_close(fast[:2], plain[:2], rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(fast[2], plain[2], strict=True):
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm() + 1e-6
    torch.testing.assert_close(fast[3], plain[3], rtol=1e-4, atol=1e-5)


def test_compiled_by_inductor_in_one_graph_it_gives_the_plain_result(shapes):
    # Frozen and live norms at once, and more RoI slots than proposals, so that some are padding.
    settings = LIVE_NORMS | {
        "MODEL.RESNETS.NORM_FUNC": "FrozenBN",
        "MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN": 12,
    }
    planner, make = pipeline(shapes)
    plain, batch = tiny_model(settings), make(next(planner.plans())._replace(slots=8))
    fast = copy.deepcopy(plain)
    scalar = {"cpp.simdlen": 1}  # Vector code takes the C++ compiler twice as long.
    forward = partial(compute_terms, fast, way=FAST)
    compiled = torch.compile(forward, fullgraph=True, dynamic=False, options=scalar)
    assert not batch.valid.all()
    assert_agree(
        losses_and_gradients(fast, compiled, batch),
        losses_and_gradients(plain, partial(compute_terms, plain, way=TORCHVISION), batch),
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        LIVE_NORMS,
        {"MODEL.RPN.FPN_POST_NMS_PER_BATCH": True, "MODEL.ROI_MASK_HEAD.USE_GN": True},
    ],
)
def test_padded_slots_change_nothing(settings, shapes):
    planner, make = pipeline(shapes)
    plan, plain = next(planner.plans()), tiny_model(settings)
    fast = copy.deepcopy(plain)
    assert_agree(
        losses_and_gradients(
            fast, partial(compute_terms, fast, way=FAST), make(plan._replace(slots=40))
        ),
        losses_and_gradients(plain, partial(compute_terms, plain, way=TORCHVISION), make(plan)),
    )


class NoHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert not any(x.is_cpu and x.dim() for x in tensors), f"{function} reads host memory"
        return function(*args, **(kwargs or {}))


def test_the_step_neither_reads_the_device_nor_copies_to_it(shapes, monkeypatch):
    """Either would stall the GPU, or break a graph. On the meta device, reading a value raises."""
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: None)  # It has no meta kernel.
    meta, settings = torch.device("meta"), LIVE_NORMS | {"SOLVER.CLIP_GRAD_NORM": 1}
    model, batch = tiny_model(settings).to(meta), first_batch(shapes).to(meta)
    objective = Objective(model, meta, torch.float32)
    objective.fast = {shape_of(batch): partial(compute_terms, model, way=FAST)}
    step = Step(objective, build_solver(model.cfg, model, torch.float16))
    with NoHostTensors():
        step([batch], lr=0.1)
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        step.outcomes()


class Rerun:
    """Has a CUDA graph's semantics on a CPU: a replay overwrites the tensors that it recorded."""

    def warm_up(self, work):
        work()

    def record(self, work):
        outputs = work()

        def replay():
            for old, new in zip(tree_leaves(outputs), tree_leaves(work()), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)

        return outputs, replay


def test_replays_take_new_batches_and_accumulate_gradients(shapes):
    planner, make = pipeline(shapes)
    batches = [
        make(plan._replace(slots=8)) for plan, _ in zip(planner.plans(), range(3), strict=False)
    ]
    model, gradients = tiny_model(), []
    forward = partial(compute_terms, model, way=FAST)
    for way in (Graphed(forward, list(model.parameters()), batches[0], Rerun()), forward):
        model.zero_grad()
        for weight, batch in enumerate(batches[1:], 2):
            terms = way(batch)
            (terms.loss(terms.counts) * weight).backward()
        gradients.append([x.grad.clone() for x in model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.fixture
def uncompiled(monkeypatch):
    """Take the whole route of a GPU run, with stand-ins for the compiler and the graphs."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(accelerate, "CudaRecorder", Rerun)
    monkeypatch.setattr("detbench.engine.setup.is_wanted", lambda setting, _: setting != "off")
    monkeypatch.setattr("detbench.engine.setup.choose_effort", lambda *_: Effort(True, True))


def assert_runs_agree(root):
    fast, plain = ([x["loss"] for x in logged(root / name)] for name in ("fast", "plain"))
    assert fast == pytest.approx(plain, rel=1e-3)
    fast, plain = saved(root / "fast"), saved(root / "plain")
    torch.testing.assert_close(fast["model"], plain["model"], rtol=1e-4, atol=1e-4)
    for name, momentum in plain["optimizer"]["momentum"].items():
        assert (fast["optimizer"]["momentum"][name] - momentum).norm() <= 2e-3 * momentum.norm()


def test_training_fast_and_plain_agree_and_trial_steps_leave_no_trace(uncompiled, train, tmp_path):
    settings = LIVE_NORMS | {
        "INPUT.MIN_SIZE_TRAIN": (32, 64, 96),
        "SOLVER.IMS_PER_BATCH": 1,
        "SOLVER.MAX_ITER": 6,
        "SOLVER.BASE_LR": 0,  # Momentum still gathers every gradient.
    }
    train(settings | {"ACCELERATE": "off", "OUTPUT_DIR": tmp_path / "plain"})
    printed = train(settings | {"ACCELERATE": "on", "OUTPUT_DIR": tmp_path / "fast"})

    assert "fast path agrees" in printed.out
    assert "the others take the plain way" in printed.err
    assert_runs_agree(tmp_path)


def cut_off_the_box_head(monkeypatch):
    def pool(pyramid, requests):
        for_boxes, for_masks = FAST.roi_align(pyramid, requests)
        return [for_boxes.detach(), for_masks]

    monkeypatch.setattr(accelerate, "FAST", Way(FAST.nms, pool, FAST.rows))


def lose_one_tensors_gradient(monkeypatch):
    def compute(model, batch, way):
        name = "backbone.body.layer3.0.conv2.weight"
        frozen = {name: model.get_parameter(name).detach()}
        return compute_terms(
            lambda *args: torch.func.functional_call(model, frozen, args), batch, way
        )

    monkeypatch.setattr(accelerate, "compute_terms", compute)


def break_the_kernel(monkeypatch):
    monkeypatch.setattr("detbench.ops.kernels.nms_mask", lambda boxes, valid, threshold: valid)


def lose_the_compiler(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setattr(torch, "compile", fail)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (cut_off_the_box_head, "gradient norm 0 in backbone"),
        (lose_one_tensors_gradient, "no gradient to backbone.body.layer3.0.conv2"),
        (break_the_kernel, "NMS kernel"),
        (lose_the_compiler, "C++ compiler"),
    ],
)
def test_a_fault_is_an_error_when_on_and_one_warning_when_auto(
    fault, message, uncompiled, train, monkeypatch, folder, tmp_path
):
    fault(monkeypatch)
    assert message in train({"ACCELERATE": "on"}, status=2).err
    assert not folder.exists()

    assert train({"ACCELERATE": "auto"}).err.count(message) == 1
    train({"ACCELERATE": "off", "OUTPUT_DIR": tmp_path / "plain"})
    torch.testing.assert_close(
        saved(folder)["model"], saved(tmp_path / "plain")["model"], rtol=0, atol=0
    )


def test_adaptive_pooling_cannot_be_fast(train):
    settings = {"ACCELERATE": "on", "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 0}
    assert "POOLER_SAMPLING_RATIO" in train(settings, status=2).err


def test_auto_spends_only_what_the_schedule_repays(shapes, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    objective = Objective(tiny_model(LIVE_NORMS), torch.device("cpu"), torch.float32)
    examples, before = [first_batch(shapes)], copy.deepcopy(objective.state_dict())
    assert choose_effort("auto", objective, examples, 20) is None
    assert choose_effort("auto", objective, examples, 10**7) == Effort(True, True)
    torch.testing.assert_close(objective.state_dict(), before, atol=0, rtol=0)

    monkeypatch.setattr(costs, "_plain_seconds", lambda *_: 0.1)  # 1,000 passes then save 25 s.
    assert choose_effort("auto", objective, examples, 1000) == Effort(False, True)
    for seconds, pays in ((80, True), (30, False)):  # The first time is that of a cold cache.
        costs.record_cost(objective, examples, seconds)
        assert choose_effort("auto", objective, examples, 1000).compile == pays
    assert not accelerate.is_wanted("auto", objective.device)
