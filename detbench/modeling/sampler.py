"""Picks the anchors and RoIs to train on, at random but without a generator.

Each candidate gets a key, hashed from its image's seed and its own identity, and the highest keys
win. The choice therefore does not depend on the candidate's slot, the padding or the rank.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_BITS = 2**31 - 1


def random_keys(seeds: Tensor, ids: Tensor) -> Tensor:
    """Hash [B] seeds below 2**62 and [B or 1, N] identities to [B, N] keys in [0, 2**31).

    Every step is a bijection on 31 bits, so an image's keys never tie. No product overflows.
    """
    x = (ids ^ seeds[:, None]) & _BITS
    for multiplier in (0x7FEB352D, 0x046CA68B, 0x2C1B3C6D):
        x = (x * multiplier + (seeds[:, None] >> 31)) & _BITS
        x = x ^ (x >> 15)
    return x.int()


@dataclass(frozen=True)
class Sampler:
    per_image: int
    positive_fraction: float

    @property
    def max_positives(self) -> int:
        return int(self.per_image * self.positive_fraction)

    def __call__(
        self, keys: Tensor, positive: Tensor, negative: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take up to `max_positives` positives from [B, N] candidates, and fill with negatives.

        Returns:
            The candidates' indices with positives first, whether each is positive, and whether
            it is a sample at all. All are [B, min(per_image, N)].
        """
        slots = min(self.per_image, keys.shape[1])
        high, positives = keys.masked_fill(~positive, -1).topk(min(self.max_positives, slots))
        low, negatives = keys.masked_fill(~negative, -1).topk(slots)
        high = torch.where(high >= 0, high.long() + _BITS + 1, -1)
        key, order = torch.cat([high, low.long()], 1).topk(slots)
        return torch.cat([positives, negatives], 1).gather(1, order), key > _BITS, key >= 0
