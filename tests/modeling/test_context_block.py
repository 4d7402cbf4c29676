"""Global context blocks in a ResNet."""

import pytest
import torch
from torch import nn

from detbench.modeling.backbone.context import GlobalContext


@pytest.mark.parametrize("multiply", [False, True])
def test_context_block_starts_as_identity_and_ignores_padding(multiply):
    block, x = GlobalContext(16, ratio=0.25, multiply=multiply), torch.randn(2, 16, 5, 6)
    sizes = torch.tensor([[5, 6], [3, 4]])
    assert torch.equal(block(x, sizes), x)

    nn.init.normal_(block.transform[-1].weight)
    for image, output, (h, w) in zip(x, block(x, sizes), sizes, strict=True):
        real = image[:, :h, :w]
        pooled = real.flatten(1) @ (block.query @ real.flatten(1)).softmax(0)
        term = block.transform(pooled)[:, None, None]
        torch.testing.assert_close(
            output[:, :h, :w], real * 2 * term.sigmoid() if multiply else real + term
        )
