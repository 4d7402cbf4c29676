"""Picks the anchors and RoIs to train on, at random but without a generator.

Each candidate gets a key, hashed from its image's seed and its own identity, and the highest keys
win. The choice therefore does not depend on the candidate's slot, the padding or the rank.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_KEY_BITS = 31
_MAX_KEY = 2**_KEY_BITS - 1
_HASH_MULTIPLIERS = (0x7FEB352D, 0x046CA68B, 0x2C1B3C6D)  # odd, and so invertible
_HASH_SHIFT = 15


def random_keys(seeds: Tensor, ids: Tensor) -> Tensor:
    """Hash [B] seeds below 2**62 and [B or 1, N] identities to [B, N] keys in [0, 2**31).

    Every step is a bijection on 31 bits, so an image's keys never tie. No product overflows.
    """
    keys = (ids ^ seeds[:, None]) & _MAX_KEY
    high_seed_bits = seeds[:, None] >> _KEY_BITS
    for multiplier in _HASH_MULTIPLIERS:
        keys = (keys * multiplier + high_seed_bits) & _MAX_KEY
        keys = keys ^ (keys >> _HASH_SHIFT)
    return keys.int()


def random_fractions(seeds: Tensor, count: int) -> Tensor:
    """Hash [B] seeds to [B, count] numbers that are uniform from 0 to 1."""
    ids = torch.arange(count, device=seeds.device)
    return random_keys(seeds, ids[None]).float() / _MAX_KEY


@dataclass(frozen=True)
class Sampler:
    """Samples a fixed number of slots per image, with a quota for the positives."""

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
        num_slots = min(self.per_image, keys.shape[1])
        positive_slots = min(self.max_positives, num_slots)
        # A key of -1 marks a slot for which no candidate was left.
        positive_keys, positive_index = keys.masked_fill(~positive, -1).topk(positive_slots)
        negative_keys, negative_index = keys.masked_fill(~negative, -1).topk(num_slots)
        # Lifted above every negative's key, the positives come first.
        positive_keys = torch.where(positive_keys >= 0, positive_keys.long() + _MAX_KEY + 1, -1)
        sampled_keys, order = torch.cat([positive_keys, negative_keys.long()], 1).topk(num_slots)
        index = torch.cat([positive_index, negative_index], 1).gather(1, order)
        is_positive = sampled_keys > _MAX_KEY
        is_sample = sampled_keys >= 0
        return index, is_positive, is_sample
