"""How ranks and workers share the cores."""

import pytest
import torch

from detbench import distributed
from detbench.runtime import cores


@pytest.mark.parametrize(
    ("affinities", "expected"),
    [
        ([range(64)] * 4, 16),  # no binding
        ([range(0, 16), range(16, 32), range(32, 48), range(48, 64)], 16),  # cores of their own
        ([range(0, 32), range(0, 32), range(32, 64), range(32, 64)], 16),  # two to a socket
        ([range(2)] * 3, 1),
    ],
)
def test_a_rank_gets_its_share_of_the_cores_that_it_may_use(affinities, expected, monkeypatch):
    def gather(own):
        host, _ = own
        return [(host, set(x)) for x in affinities] + [(f"not {host}", set(range(64)))]

    monkeypatch.setattr(cores, "usable_cores", lambda: set(affinities[0]))
    monkeypatch.setattr(distributed, "gather", gather)
    assert cores.share_of_cores() == expected


def test_a_chosen_number_of_workers_is_honoured(train, monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: {0})
    make_loader, started = torch.utils.data.DataLoader, []

    def loader(*arguments, **options):
        started.append(options["num_workers"])
        return make_loader(*arguments, **options)

    monkeypatch.setattr(torch.utils.data, "DataLoader", loader)
    train({"DATALOADER.NUM_WORKERS": 3})
    assert started == [3]
