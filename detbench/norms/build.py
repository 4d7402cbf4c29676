"""Makes the norm factory for a component of the model from a config."""

from functools import partial, update_wrapper
from typing import Any

from torch import nn

from detbench.config.node import Config
from detbench.norms.registry import NORM_FUNC, NormFactory
from detbench.runtime.device import may_use_gpu


def build_norm(cfg: Config, section: str, legacy_name: str, *, on_rois: bool) -> NormFactory:
    """Return the factory that `MODEL.<section>.NORM_FUNC` names.

    Args:
        legacy_name: the norm that maskrcnn-benchmark's keys ask for, used if that key is unset.
        on_rois: the norm's rows are RoIs, not images.
    """
    name = cfg.MODEL[section].NORM_FUNC or legacy_name
    if name == "ApexSyncBN" and on_rois:
        name = "SyncBN"  # apex's kernels do not guard against a rank without RoIs.
    NORM_FUNC.lookup(name, key=f"MODEL.{section}.NORM_FUNC")
    return build_named_norm(cfg, name)


def build_named_norm(cfg: Config, name: str) -> NormFactory:
    """Return the factory of a registered norm, with the config's settings for it."""
    factory = _with_marking(NORM_FUNC[name])
    batch_norm = cfg.MODEL.BATCH_NORM
    group_norm = cfg.MODEL.GROUP_NORM
    if name == "FrozenBN":
        return partial(factory, eps=batch_norm.EPSILON)
    if name in ("BN", "SyncBN"):
        return partial(factory, eps=batch_norm.EPSILON, momentum=batch_norm.MOMENTUM)
    if name == "ApexSyncBN":
        on_gpu = may_use_gpu(cfg.MODEL.DEVICE)
        return partial(factory, on_gpu=on_gpu, eps=batch_norm.EPSILON, momentum=batch_norm.MOMENTUM)
    if name in ("GroupNorm", "GN"):
        return partial(
            factory,
            eps=group_norm.EPSILON,
            groups=group_norm.NUM_GROUPS,
            channels_per_group=group_norm.DIM_PER_GP,
        )
    return factory


def build_optional_norm(cfg: Config, section: str) -> NormFactory | None:
    """Return the factory for the FPN or a RoI head, or None if its section asks for no norm."""
    node = cfg.MODEL[section]
    if not node.NORM_FUNC and not node.USE_GN:
        return None
    return build_norm(cfg, section, "GN", on_rois=section.startswith("ROI_"))


def _with_marking(factory: NormFactory) -> NormFactory:
    """Let `modeling.components` recognise the factory's modules, whatever their class.

    A registered class is returned as it is: its instances are recognised by their class, and a
    plug-in may pass it to `isinstance`.
    """
    if isinstance(factory, type):
        return factory
    # Unlike a closure, a partial can be pickled with a model that keeps its factory.
    return update_wrapper(partial(_make_and_mark, factory), factory)


def _make_and_mark(factory: NormFactory, /, *args: Any, **kwargs: Any) -> nn.Module:
    norm = factory(*args, **kwargs)
    # A plain attribute survives copying, and stays out of the state dict.
    vars(norm)["made_by_norm_factory"] = True
    return norm
