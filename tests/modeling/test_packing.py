"""Folded norms and packed weights give the results of the plain layers."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.comparisons import assert_near
from support.helpers import everywhere, tiny_model

from detbench import Predictor
from detbench.modeling import layers
from detbench.modeling.packing import pack_weights, weights_packed
from detbench.norms.batch import BatchNorm
from detbench.norms.frozen import FrozenBatchNorm


@pytest.mark.parametrize("side", [2, 30], ids=["scales the output", "scales the kernel"])
def test_a_folded_norm_gives_the_norms_result(side):
    layer, norm = layers.conv(8, 8, 3, bias=False), FrozenBatchNorm(8)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 2)
    x, weight = torch.randn(2, 8, side, side), layer.weight
    statistics = (t.double() for t in (norm.running_mean, norm.running_var, norm.weight, norm.bias))
    expected = F.batch_norm(F.conv2d(x.double(), weight.double(), padding=1), *statistics)
    found, probe = layers.layer_then_norm(layer, norm, x), torch.randn(expected.shape)
    assert_near(found, expected, 1e-6)
    gradients = [torch.autograd.grad(y, weight, probe.to(y.dtype))[0] for y in (found, expected)]
    assert_near(*gradients, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options", [{}, {"stride": 2}, {"dilation": 2, "groups": 4}, {"kernel": 1, "bias": False}]
)
@torch.no_grad()
def test_a_packed_convolution_serves_inputs_of_any_shape(options, dtype):
    layer = layers.conv(128, 128, **{"kernel": 3} | options).to(memory_format=torch.channels_last)
    exact = copy.deepcopy(layer).double()
    pack_weights(layer)
    for shape in [(2, 128, 5, 7), (1, 128, 24, 31), (0, 128, 14, 14), (3, 128, 1, 1)]:
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            found = layer(x)
        assert found.dtype == dtype
        assert_near(found, exact(x.double()), 3e-6 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}])
@torch.no_grad()
def test_a_batch_norm_that_lacks_some_terms_is_not_folded(options):
    block = layers.with_norm(layers.conv(4, 4, 3), lambda c: BatchNorm(c, **options)).eval()
    x = torch.randn(2, 4, 5, 5)
    expected = block(x)
    pack_weights(block)
    assert_near(block(x), expected, 1e-6)


@pytest.mark.parametrize("norm", ["FrozenBN", "BN", "SyncBN", "GN"])
def test_packing_changes_no_detection_and_ends_with_its_block(norm):
    model = tiny_model(everywhere(norm)).eval()
    batch = torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8), torch.tensor([[64, 96]] * 2)
    for _ in range(2):  # The second time, a stale copy of the weights would show.
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and "anchors" not in name:
                tensor.mul_(torch.empty_like(tensor).uniform_(0.8, 1.2))
                tensor.add_(0.1 * torch.rand_like(tensor) * (tensor.dim() == 1))
        expected = model.detect(*batch)
        with weights_packed(model):
            found = model.detect(*batch)
        assert len(expected.boxes) > 10
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_a_predictor_folds_once_and_can_still_be_pickled(train, shapes, folder, monkeypatch):
    train({"SOLVER.MAX_ITER": 1})
    predictor, image = Predictor(folder, threshold=0), shapes.with_suffix("") / "0001.jpg"
    expected = predictor(image)[0].to_json()
    assert pickle.loads(pickle.dumps(predictor))(image)[0].to_json() == expected
    monkeypatch.setattr(layers, "scale_and_shift", None)
    monkeypatch.setattr(layers, "PackedConv", None)
    assert predictor(image)[0].to_json() == expected
