"""The CPU's own convolution algorithms, against torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparisons import assert_near
from torch.utils.flop_counter import FlopCounterMode

from detbench.modeling import layers
from detbench.ops import convolution, winograd

x86 = pytest.mark.skipif(not convolution._IS_X86, reason="other CPUs keep torch's algorithms")


@given(st.integers(1, 5), st.integers(1, 19), st.integers(1, 19), st.booleans(), st.booleans())
def test_winograd_is_a_convolution_with_its_gradients(images, height, width, bias, in_parts):
    torch.manual_seed(0)
    inputs = [torch.randn(images, 6, height, width), torch.randn(4, 6, 3, 3), torch.randn(4)]
    ours = [x.requires_grad_() for x in inputs[: 2 + bias]]
    exact = [x.detach().double().requires_grad_() for x in ours]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_PIXELS_AT_ONCE", 30 if in_parts else 10**6)
        kernel = winograd.transform_kernel(ours[1], torch.float32)
        found = winograd.conv3x3(ours[0], kernel, ours[2] if bias else None).mul_(2)
    expected = 2 * F.conv2d(*exact, padding=1)
    assert_near(found, expected, 3e-6)
    probe = torch.randn(found.shape)
    gradients = torch.autograd.grad(found, ours, probe)
    for pair in zip(gradients, torch.autograd.grad(expected, exact, probe.double()), strict=True):
        assert_near(*pair, 1e-5)


def test_winograd_in_bf16_loses_about_one_bit_more_than_the_direct_method():
    inputs = [torch.randn(2, 32, 13, 18).bfloat16(), torch.randn(16, 32, 3, 3), torch.randn(16)]
    x, weight, bias = (tensor.requires_grad_() for tensor in inputs)
    probe = torch.randn(2, 16, 13, 18).bfloat16()

    def results(y):
        return y, *torch.autograd.grad(y, inputs, probe.to(y.dtype))

    exact = results(F.conv2d(x.double(), weight.double(), bias.double(), padding=1))
    ours = results(winograd.conv3x3(x, winograd.transform_kernel(weight, torch.bfloat16), bias))
    assert ours[0].dtype == torch.bfloat16
    for found, expected in zip(ours, exact, strict=True):
        assert_near(found.double(), expected.double(), 2 * 2**-8)


@x86
@pytest.mark.parametrize(
    ("options", "autocast", "share"),
    [
        ({}, False, 0.4),
        ({}, True, 1),
        ({"stride": 2}, False, 1),
        ({"dilation": 2}, False, 1),
        ({"groups": 2}, False, 1),
    ],
)
def test_only_the_layers_that_gain_take_winograd(options, autocast, share):
    layer, x = layers.conv(128, 128, 3, **options), torch.randn(1, 128, 64, 64)
    with torch.autocast("cpu", enabled=autocast), FlopCounterMode(display=False) as counter:
        found = layer(x)
    expected = F.conv2d(x.double(), layer.weight.double(), layer.bias.double(), *layer.options)
    assert_near(found, expected, 1e-2 if autocast else 3e-6)
    direct = 2 * expected[0, 0].numel() * layer.weight.numel()
    assert share - 0.15 < counter.get_total_flops() / direct <= share


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("channels", [3, 8, 12, 15, 16, 24, 64])
def test_only_a_narrow_strided_1x1_loses_its_stride(channels, dtype, monkeypatch):
    """With the stride, oneDNN's backward pass would corrupt the heap at these sizes."""
    strides, torchs_conv2d = [], F.conv2d

    def noting_stride(*arguments, **options):
        strides.append(options["stride"])
        return torchs_conv2d(*arguments, **options)

    monkeypatch.setattr(F, "conv2d", noting_stride)
    layer = layers.conv(channels, 8, 1, stride=2).to(memory_format=torch.channels_last)
    x = torch.randn(2, channels, 81, 120).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        y = layer(x)
    assert strides == [(2, 2) if channels in (16, 64) else (1, 1)]

    upstream = torch.randn_like(y)
    y.backward(upstream)
    expected = torch.einsum("nchw,nohw->oc", x[:, :, ::2, ::2].double(), upstream.double())
    error = (layer.weight.grad.flatten(1) - expected).norm() / expected.norm()
    assert error < (1e-5 if dtype == torch.float32 else 1e-2)
