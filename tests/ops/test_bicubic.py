"""The matrices that stand for bicubic resizing in an export, against torch's operator."""

import pytest
import torch
import torch.nn.functional as F

from detbench.ops.bicubic import bicubic_weights


@pytest.mark.parametrize("cells", [2, 3, 56])
@pytest.mark.parametrize("length", [1, 7, 49, 56, 333])
def test_the_weights_resize_as_torch_does(cells, length):
    values = torch.randn(cells, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(values.view(1, 1, 1, -1), (1, length), mode="bicubic").flatten()
    weights = bicubic_weights(cells, torch.tensor([5, length]), 400)[1, :length]
    torch.testing.assert_close(weights @ values, expected, rtol=0, atol=1e-4)
