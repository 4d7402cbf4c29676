"""`NORM_FUNC`, the one place from which every part of a model takes its norm."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from torch import nn

from detbench.errors import InputError, suggest
from detbench.norms.apex import apex_sync_batch_norm
from detbench.norms.batch import BatchNorm, SyncBatchNorm
from detbench.norms.frozen import FrozenBatchNorm
from detbench.norms.group import GroupNorm

NormFactory = Callable[..., nn.Module]
Factory = TypeVar("Factory", bound=NormFactory)


class NormRegistry(Mapping[str, NormFactory]):
    """Maps a name to a factory `(channels) -> nn.Module`."""

    def __init__(self, factories: dict[str, NormFactory]) -> None:
        self._factories = factories

    def register(self, name: str) -> Callable[[Factory], Factory]:
        """Decorate a class or a function, so that configs can name it."""
        if not isinstance(name, str):
            raise InputError('A norm needs a name: write @NORM_FUNC.register("MyNorm").')

        def add(factory: Factory) -> Factory:
            if self._factories.setdefault(name, factory) is not factory:
                raise InputError(f"A norm named {name!r} is registered already. Pick another name.")
            return factory

        return add

    def lookup(self, name: str, *, key: str) -> NormFactory:
        """Return the factory that the setting `key` names."""
        if name not in self:
            raise InputError(
                f"{key} is {name!r}, but no norm has that name.{suggest(name, self)} Choose from "
                f"{', '.join(self)}, or register yours with @NORM_FUNC.register({name!r}) in a "
                "file that PLUGINS lists."
            )
        return self[name]

    def __getitem__(self, name: str) -> NormFactory:
        if name not in self._factories:
            raise KeyError(f"No norm is named {name!r}.{suggest(str(name), self)}")
        return self._factories[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._factories)

    def __len__(self) -> int:
        return len(self._factories)


NORM_FUNC = NormRegistry(
    {
        "FrozenBN": FrozenBatchNorm,
        "BN": BatchNorm,
        "SyncBN": SyncBatchNorm,
        "ApexSyncBN": apex_sync_batch_norm,
        "GroupNorm": GroupNorm,
        "GN": GroupNorm,
    }
)
