"""Copying a batch to its device."""

import torch
from support.helpers import first_batch

from detbench.runtime.uploads import to_device


def test_fields_lose_precision_only_on_a_device_without_float64(supports_float64, shapes):
    batch = first_batch(shapes)
    batch = batch._replace(fields=torch.rand(*batch.valid.shape, 3, dtype=torch.float64))

    arrived = to_device(batch, torch.device("cpu"))

    expected = batch if supports_float64 else batch._replace(fields=batch.fields.float())
    torch.testing.assert_close(arrived._asdict(), expected._asdict(), atol=0, rtol=0)
    assert any(tensor.dtype == torch.float64 for tensor in arrived) == supports_float64
