"""Makes a part's norm factory from a config."""

from functools import partial

from detbench.config.node import Config
from detbench.norms.registry import NORM_FUNC, NormFactory
from detbench.runtime.device import may_use_gpu


def build_norm(cfg: Config, section: str, legacy_name: str, *, on_rois: bool) -> NormFactory:
    """Return the factory that `MODEL.<section>.NORM_FUNC` names or, if unset, the legacy keys."""
    name = cfg.MODEL[section].NORM_FUNC or legacy_name
    if name == "ApexSyncBN" and on_rois:
        name = "SyncBN"  # apex's kernels do not guard against a rank without RoIs.
    factory = NORM_FUNC.lookup(name, key=f"MODEL.{section}.NORM_FUNC")
    batch, group = cfg.MODEL.BATCH_NORM, cfg.MODEL.GROUP_NORM
    if name == "FrozenBN":
        return partial(factory, eps=batch.EPSILON)
    if name == "ApexSyncBN":
        factory = partial(factory, on_gpu=may_use_gpu(cfg.MODEL.DEVICE))
    if name in ("BN", "SyncBN", "ApexSyncBN"):
        return partial(factory, eps=batch.EPSILON, momentum=batch.MOMENTUM)
    if name in ("GroupNorm", "GN"):
        split = {"groups": group.NUM_GROUPS, "channels_per_group": group.DIM_PER_GP}
        return partial(factory, eps=group.EPSILON, **split)
    return factory


def build_optional_norm(cfg: Config, section: str) -> NormFactory | None:
    wanted = cfg.MODEL[section].NORM_FUNC or cfg.MODEL[section].USE_GN
    return build_norm(cfg, section, "GN", on_rois=section.startswith("ROI_")) if wanted else None
