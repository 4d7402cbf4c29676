"""A yacs config that knows which of its values the user chose."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import yaml
from yacs.config import CfgNode

from detbench.config.keys import KEYS

DERIVED = "_DERIVED_"


class Config(CfgNode):
    """Read it as `cfg.MODEL.WEIGHT`, or as `cfg.at("MODEL.WEIGHT")`."""

    given: frozenset[str]  # keys that a file or an override set
    derived: dict[str, Any]  # values filled in from weights or data

    @staticmethod
    def of(given: Mapping[str, Any], derived: Mapping[str, Any] | None = None) -> "Config":
        """Make a frozen config: given values, over derived ones, over the defaults."""
        derived = {name: value for name, value in (derived or {}).items() if name not in given}
        cfg = Config()
        for name, key in KEYS.items():
            *sections, leaf = name.split(".")
            node = reduce(lambda parent, x: parent.setdefault(x, CfgNode()), sections, cfg)
            node[leaf] = given.get(name, derived.get(name, key.default))
        cfg.__dict__.update(given=frozenset(given), derived=derived)
        cfg.freeze()
        return cfg

    def at(self, name: str) -> Any:
        return reduce(getitem, name.split("."), self)

    def chosen(self) -> dict[str, Any]:
        """Return what the user set, in a file, on the command line or by assignment."""
        return {
            name: value
            for name, value in flatten(self)
            if name not in KEYS
            or name in self.given
            or value != self.derived.get(name, KEYS[name].default)
        }

    def deriving(self, values: Mapping[str, Any]) -> "Config":
        """Return a copy in which these values fill the keys that the user left unset."""
        return Config.of(self.chosen(), {**self.derived, **values})

    def to_dict(self) -> dict[str, Any]:
        """Return nested dicts and lists, which `torch.load(weights_only=True)` accepts."""
        return _plain(self)

    def to_yaml(self) -> str:
        """Write every key that has a feature. Loaded again, derived keys count as unset."""
        tree: dict[str, Any] = {}
        for name, value in flatten(self):
            *sections, leaf = name.split(".")
            if not KEYS[name].absent:
                reduce(lambda parent, x: parent.setdefault(x, {}), sections, tree)[leaf] = value
        settings, derived = (
            yaml.dump(_plain(part), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
            for part in (tree, {DERIVED: self.derived})
        )
        note = "# Left unset: where a value above is still the one below, it is derived again.\n"
        return settings + note + derived


class _Dumper(yaml.SafeDumper):
    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted name, value) for each leaf of nested mappings."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(inner) for name, inner in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value
