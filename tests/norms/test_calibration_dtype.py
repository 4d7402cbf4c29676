"""Recalibration, on devices with and without float64."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from detbench.norms.batch import BatchNorm
from detbench.norms.calibration import recalibrate, recompute_statistics, statistics_gaps


class RecordDtypes(TorchDispatchMode):
    """Collects the dtype of every tensor that an operation returns."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.dtypes.add(result.dtype)
        return result


def folded_model():
    norm = BatchNorm(4)
    nn.init.uniform_(norm.weight, 2, 3)
    nn.init.normal_(norm.bias)
    return nn.Sequential(nn.Conv2d(3, 4, 1), norm)


def test_recalibration_keeps_the_function(supports_float64):
    model = folded_model()
    images = torch.randn(64, 3, 4, 4) * 5 + 3
    expected = model.eval()(images)

    with RecordDtypes() as recorder:
        recalibrate(model, {"1": model[1]}, lambda: [model(batch) for batch in images.chunk(4)])

    assert (torch.float64 in recorder.dtypes) == supports_float64
    torch.testing.assert_close(model.eval()(images), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.train()(images), expected, rtol=1e-4, atol=1e-4)


def test_recomputed_statistics_are_those_of_the_input(supports_float64):
    model = folded_model()
    images = torch.randn(64, 3, 4, 4) * 5 + 3
    layers = {"1": model[1]}

    with RecordDtypes() as recorder:
        recompute_statistics(model, layers, lambda: model(images))
        gaps = statistics_gaps(model, layers, lambda: model(images))

    assert (torch.float64 in recorder.dtypes) == supports_float64
    var, mean = torch.var_mean(model[0](images), dim=(0, 2, 3))
    torch.testing.assert_close(model[1].running_mean, mean, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model[1].running_var, var, rtol=1e-4, atol=1e-4)
    assert gaps["1"] < 1e-3
