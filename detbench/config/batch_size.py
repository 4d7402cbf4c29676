"""The batch size: dividing it among ranks, and what the learning rate and the schedule owe it."""

from collections.abc import Collection

from detbench.config.node import Config
from detbench.console import log
from detbench.errors import InputError

_REFERENCE = "SOLVER.REFERENCE_BATCH_SIZE"
_DURATIONS = ("MAX_ITER", "WARMUP_ITERS", "CHECKPOINT_PERIOD", "TEST_PERIOD", "EARLY_TEST")
_FAR = 2  # A batch this many times the reference, or this fraction of it, gets a warning.


def with_reference(recipe: Config, cfg: Config, typed: Collection[str]) -> Config:
    """Note which batch size a recipe's values were meant for, given the `typed` overrides."""
    reference = cfg.at(_REFERENCE) or recipe.SOLVER.IMS_PER_BATCH
    batch, rate = cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.BASE_LR
    linear_rate = recipe.SOLVER.BASE_LR * batch / reference
    if (
        "SOLVER.BASE_LR" in typed
        and not cfg.SOLVER.SCALE_TO_BATCH
        and linear_rate / _FAR < rate < linear_rate * _FAR
    ):
        reference = batch  # The user has done the scaling.
    if reference != (cfg.at(_REFERENCE) or batch):
        cfg = Config.of(cfg.chosen() | {_REFERENCE: reference})
    return scaled_to_batch(cfg, keep=typed)


def counts_epochs(cfg: Config) -> bool:
    return cfg.SOLVER.MAX_EPOCHS > 0 and "SOLVER.MAX_ITER" not in cfg.chosen()


def scaled_to_batch(cfg: Config, keep: Collection[str] = ()) -> Config:
    """Apply `SOLVER.SCALE_TO_BATCH`. The reference becomes the batch, so twice is as once."""
    solver = cfg.SOLVER
    if not solver.SCALE_TO_BATCH or solver.REFERENCE_BATCH_SIZE in (0, solver.IMS_PER_BATCH):
        return cfg
    ratio = solver.IMS_PER_BATCH / solver.REFERENCE_BATCH_SIZE
    values = {
        "BASE_LR": solver.BASE_LR * ratio,
        **{name: solver[name] and max(1, round(solver[name] / ratio)) for name in _DURATIONS},
    }
    if solver.LR_DECAY == "step":
        values["STEPS"] = tuple(x if x < 1 else round(x / ratio) for x in solver.STEPS)
    if counts_epochs(cfg):
        del values["MAX_ITER"]
    scaled = {f"SOLVER.{name}": x for name, x in values.items() if f"SOLVER.{name}" not in keep}
    return Config.of(cfg.chosen() | scaled | {_REFERENCE: solver.IMS_PER_BATCH}, cfg.derived)


def check_batch_size(cfg: Config, ranks: int) -> int:
    """Return the number of images in one forward pass of one rank."""
    solver = cfg.SOLVER
    batch, parts = solver.IMS_PER_BATCH, ranks * solver.ACCUMULATION_STEPS
    if batch % parts:
        nearest = [str(x) for x in (batch - batch % parts, batch + -batch % parts) if x]
        accumulated = f" times {solver.ACCUMULATION_STEPS} accumulation steps" * (parts > ranks)
        raise InputError(
            f"SOLVER.IMS_PER_BATCH is {batch}, for all processes together, which does not divide "
            f"among {ranks} of them{accumulated}. Use {' or '.join(nearest)}."
        )
    reference = solver.REFERENCE_BATCH_SIZE or batch
    if not reference / _FAR < batch < reference * _FAR:
        log.warning(
            f"SOLVER.IMS_PER_BATCH is {batch}, but the recipe's learning rate and schedule are for "
            f"{reference}. SOLVER.SCALE_TO_BATCH True rescales them."
        )
    return batch // parts
