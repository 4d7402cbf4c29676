import copy

import pytest
import torch
from support.families import CASCADE, KEYPOINTS, RETINANET
from support.helpers import TINY, tiny_model

from detbench import load_config
from detbench.training.solver.build import build_solver
from detbench.training.solver.muon import is_hidden_matrix, orthogonalised


def by_singular_values(matrix):
    """Apply Muon's polynomial five times to each singular value, in float64."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return ((left * values) @ right).float()


@pytest.mark.parametrize("shape", [(16, 144), (64, 27), (32, 32)])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e6])
def test_orthogonalising_is_the_polynomial_of_the_singular_values(shape, scale):
    rank_one = torch.randn(shape[0], 1) * torch.randn(1, shape[1])
    matrices = scale * torch.stack([torch.randn(shape), rank_one + 0.01 * torch.randn(shape)])
    expected = torch.stack([by_singular_values(matrix) for matrix in matrices])
    torch.testing.assert_close(orthogonalised(matrices), expected, atol=1e-3, rtol=0)
    assert not orthogonalised(torch.zeros(1, *shape)).any()


@pytest.mark.parametrize("shape", [(128, 1152), (16, 27), (128, 128)])
@pytest.mark.parametrize("steepness", [0, 1, 2])
def test_rounding_to_bf16_neither_turns_an_update_nor_lets_it_grow(shape, steepness):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = (left * torch.arange(1.0, shape[0] + 1) ** -steepness) @ right
    (update,) = orthogonalised(matrix[None], torch.bfloat16).float()
    expected = by_singular_values(matrix)
    assert torch.cosine_similarity(update.flatten(), expected.flatten(), 0) > 0.98
    assert torch.linalg.svdvals(update).max() < 1.25  # The polynomial's own peak is 1.2.


def test_updates_are_those_of_torchs_muon():
    settings = {"SOLVER.OPTIMIZER": "muon", "SOLVER.WEIGHT_DECAY": 0.4, "SOLVER.CLIP_GRAD_NORM": 5}
    model = tiny_model(settings)
    solver = build_solver(load_config(TINY, settings), model, torch.float32)
    start = copy.deepcopy(model.state_dict())
    hidden = {name: p for name, p in model.named_parameters() if is_hidden_matrix(name, p)}
    theirs = {name: p.detach().flatten(1).clone().requires_grad_() for name, p in hidden.items()}
    # torch's updates have an RMS of 0.2, and ours of 0.4.
    options = {"lr": 0.02, "weight_decay": 0.2, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    muon = torch.optim.Muon(theirs.values(), **options)
    for step in range(3):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter) * 10**step
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        for name, parameter in theirs.items():
            parameter.grad = hidden[name].grad.flatten(1) * 5 / norm
        solver.update(0.01)
        muon.step()
    assert len(hidden) == 13
    for name, parameter in theirs.items():
        change = parameter - start[name].flatten(1)
        assert (hidden[name].flatten(1) - parameter).norm() < 0.05 * change.norm()  # It is in bf16.


@pytest.mark.parametrize("settings", [CASCADE | KEYPOINTS, RETINANET])
def test_the_body_and_each_output_layer_are_left_to_adamw(settings):
    parameters = dict(tiny_model(settings).named_parameters())
    left = [name for name, p in parameters.items() if p.dim() > 1 and not is_hidden_matrix(name, p)]
    assert any(name.startswith("backbone.body.") for name in left)
    outputs = [name for name in left if not name.startswith("backbone.body.")]
    assert len(outputs) == (2 if settings is RETINANET else 2 + 3 * 2 + 1 + 1)
