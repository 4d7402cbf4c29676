"""The training loop."""

import math
from functools import partial
from pathlib import Path

from detbench import distributed
from detbench.config.node import Config
from detbench.config.resolve import resolve
from detbench.console import ProgressBar, log, transcript
from detbench.engine.checkpoint import FINAL, save_checkpoint
from detbench.engine.device import choose_device
from detbench.engine.folder import make_output_dir
from detbench.engine.meter import Meter
from detbench.engine.norm_upkeep import settle_statistics
from detbench.engine.schedule import build_schedule
from detbench.engine.setup import Run, set_up
from detbench.engine.tester import Scores, run_tests
from detbench.errors import TrainingError
from detbench.files import write_json, write_text


def train(cfg: Config, *, skip_test: bool = False) -> Scores:
    """Train, or go on with the run in `OUTPUT_DIR`, and then score each of `DATASETS.TEST`."""
    with transcript() as record:
        cfg = resolve(cfg)
        device = choose_device(cfg.MODEL.DEVICE)
        with distributed.process_group(device):
            run = set_up(cfg, device, testing=not skip_test)
            folder = make_output_dir(cfg.OUTPUT_DIR)
            record.path = folder / "log.txt"
            if run.start < cfg.SOLVER.MAX_ITER:
                _describe(run, folder)
                _loop(run, folder)
            else:
                log.info("The run is complete. Raise SOLVER.MAX_ITER, or use another OUTPUT_DIR.")
            return {} if skip_test else _test(run)


def _loop(run: Run, folder: Path) -> None:
    solver, schedule, last = run.cfg.SOLVER, build_schedule(run.cfg), run.cfg.SOLVER.MAX_ITER
    device = run.step.objective.device
    meter = Meter(
        folder / "metrics.jsonl", steps=last, clip_norm=solver.CLIP_GRAD_NORM, device=device
    )
    with ProgressBar("training", last, done=run.start) as bar:
        for iteration, batch in enumerate(
            meter.timed(run.feed(run.start, last - run.start)), run.start + 1
        ):
            run.step(batch, schedule(iteration - 1))
            bar.advance()

            logging, saving, testing = (
                iteration == last or (period > 0 and iteration % period == 0)
                for period in (solver.LOG_PERIOD, solver.CHECKPOINT_PERIOD, solver.TEST_PERIOD)
            )
            if logging or saving or testing:
                meter.add(run.step.outcomes())
            if logging:
                loss = meter.report(iteration, schedule(iteration))
                bar.note(f"loss {loss:.3f}")
                if not math.isfinite(loss):
                    raise TrainingError(
                        f"The loss is not finite at iteration {iteration}. Lower SOLVER.BASE_LR."
                    )
            if saving or testing:
                run.step.statistics.adopt_first_ranks()
            if testing:
                settle_statistics(run.cfg, run.model, partial(run.feed, iteration))
            if saving:
                _save(
                    run,
                    folder / (FINAL if iteration == last else f"model_{iteration:07d}.pth"),
                    iteration,
                )
            if testing and iteration < last:
                _test(run)
            if saving or testing:
                meter.restart_clock()


def _describe(run: Run, folder: Path) -> None:
    solver, objective, examples = run.cfg.SOLVER, run.step.objective, run.feed.make_batch.examples
    epochs = solver.MAX_ITER * solver.IMS_PER_BATCH / len(examples)
    log.info(
        f"Training for {solver.MAX_ITER} steps ({epochs:.1f} epochs) of {solver.IMS_PER_BATCH} "
        f"images, on {distributed.world_size()} x {objective.device.type} in "
        f"{str(objective.dtype).removeprefix('torch.')}; writing to {folder.resolve()}"
    )
    if solver.LR_DECAY == "step" and (late := [x for x in solver.STEPS if x >= solver.MAX_ITER]):
        log.warning(
            f"The run ends before SOLVER.STEPS {late}, so the learning rate is not lowered there. "
            "Set earlier ones, or SOLVER.LR_DECAY cosine."
        )
    if distributed.rank() == 0:
        write_text(folder / "config.yml", run.cfg.to_yaml())
        write_json(folder / "labels.json", examples.names_by_id(), indent=2)


def _save(run: Run, path: Path, iteration: int) -> None:
    if distributed.rank() == 0:
        state = run.step.solver.state_dict()
        save_checkpoint(
            path,
            model=run.model,
            solver_state=state,
            iteration=iteration,
            cfg=run.cfg,
            classes=run.classes,
        )
        log.info(f"Saved {path}")


def _test(run: Run) -> Scores:
    return run_tests(run.cfg, run.model, run.step.objective.dtype, run.classes, run.test_sets)
