"""Person search: each detection gets an embedding, so that a person can be found in other images.

The loss is Online Instance Matching (Xiao et al., 2017), on which HOIM builds. An embedding is
classified against a table with a row for each known identity, and a queue of recent strangers.
Annotations have an `identity` from 0, or none for a stranger.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from detbench import NORM_FUNC, ROI_HEADS, add_config_keys

add_config_keys(
    {
        "MODEL.REID": {
            "DIM": 256,
            "IDENTITIES": 5532,
            "QUEUE": 5000,
            "SCALE": 30.0,
            "MOMENTUM": 0.5,
            "WEIGHT": 1.0,
        }
    }
)


@ROI_HEADS.register("reid")
class ReIDHead(nn.Module):
    # Buffers are saved and resumed with the model, and spared by a step that is not finite.
    table: Tensor
    queue: Tensor

    def __init__(self, cfg: Any, channels: int) -> None:
        super().__init__()
        own, side = cfg.MODEL.REID, cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION
        self.scale, self.momentum, self.weight = own.SCALE, own.MOMENTUM, own.WEIGHT
        self.project = nn.Linear(channels * side**2, own.DIM, bias=False)
        self.norm = NORM_FUNC["SyncBN"](own.DIM)  # Over the people of all ranks, however few
        self.register_buffer("table", torch.zeros(own.IDENTITIES, own.DIM))
        self.register_buffer("queue", torch.zeros(own.QUEUE, own.DIM))

    def embed(self, features: Tensor) -> Tensor:
        return F.normalize(self.norm(self.project(features.flatten(1))).float())

    def forward(self, rois: Any) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the loss as a sum and a count. detbench divides by the count of all ranks."""
        people = rois.labels > 0
        embeddings, identities = (
            self.embed(rois.features[people]),
            rois.fields["identity"][people].long(),
        )
        logits = self.scale * embeddings @ torch.cat([self.table, self.queue]).T
        total = F.cross_entropy(logits.float(), identities, ignore_index=-1, reduction="sum")
        if self.training:  # The validation loss is computed in eval mode.
            self.remember(*of_all_ranks(embeddings.detach(), identities))
        return {"loss_oim": (self.weight * total, (identities >= 0).sum())}

    def remember(self, embeddings: Tensor, identities: Tensor) -> None:
        known = identities >= 0
        seen = torch.zeros_like(self.table).index_add(0, identities[known], embeddings[known])
        self.table.copy_(
            F.normalize(self.momentum * self.table + (1 - self.momentum) * F.normalize(seen))
        )
        self.queue.copy_(torch.cat([self.queue, embeddings[~known]])[-len(self.queue) :])

    def detect(self, rois: Any) -> dict[str, Tensor]:
        return {"embedding": self.embed(rois.features)}


def of_all_ranks(*tensors: Tensor) -> list[Tensor]:
    """Join rows in rank order, which is the batch's order. Every rank then updates alike."""
    shares: list[Any] = [[x.cpu() for x in tensors]]
    if dist.is_initialized():
        shares *= dist.get_world_size()
        dist.all_gather_object(shares, shares[0])
    return [torch.cat(rows).to(tensors[0].device) for rows in zip(*shares, strict=True)]
