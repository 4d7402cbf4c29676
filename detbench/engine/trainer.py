"""The training loop."""

from functools import partial
from pathlib import Path
from statistics import fmean

from detbench import distributed
from detbench.config.node import Config
from detbench.console import ProgressBar, log
from detbench.engine import diagnosis
from detbench.engine.checkpoint import FINAL, last_checkpoint
from detbench.engine.folder import RunFolder
from detbench.engine.meter import Meter, announce
from detbench.engine.norm_upkeep import settle_statistics
from detbench.engine.saver import Saver
from detbench.engine.schedule import build_schedule
from detbench.engine.session import open_session
from detbench.engine.setup import Run, set_up
from detbench.engine.signals import StopRequest, stop_requests
from detbench.engine.step import Outcome
from detbench.engine.tester import Scores, run_tests
from detbench.errors import Stopped

_STEPS_UNREAD_ON_GPU = 20  # Reading a step's figures makes the host wait for it.


def train(cfg: Config, *, skip_test: bool = False) -> Scores:
    """Train, or go on with the run in `OUTPUT_DIR`, and then score each of `DATASETS.TEST`."""
    with open_session(cfg) as (cfg, device, transcript), RunFolder(Path(cfg.OUTPUT_DIR)) as folder:
        checkpoint = last_checkpoint(folder.path)
        run = set_up(cfg, device, checkpoint, testing=not skip_test)
        saver = Saver(run.cfg, run.model, run.step.solver, run.health, run.classes, checkpoint)
        del checkpoint  # It is as large as the model and its momentum.
        folder.claim()
        transcript.path = folder.path / "log.txt"
        with stop_requests() as stop:
            if run.start < cfg.SOLVER.MAX_ITER:
                announce(run)
                folder.describe(run.cfg, run.feed.make_batch.examples.names_by_id())
                _loop(run, saver, stop)
            else:
                if distributed.highest(not (folder.path / FINAL).exists()):  # MAX_ITER was lowered.
                    saver.save(run.start)
                log.info("The run is complete. Raise SOLVER.MAX_ITER, or use another OUTPUT_DIR.")
            return {} if skip_test else _test(run, saver, stop, max(run.start, cfg.SOLVER.MAX_ITER))


def _loop(run: Run, saver: Saver, stop: StopRequest) -> None:
    solver, schedule, last = run.cfg.SOLVER, build_schedule(run.cfg), run.cfg.SOLVER.MAX_ITER
    device, health = run.model.device, run.health
    meter = Meter(
        saver.folder / "metrics.jsonl", steps=last, clip_norm=health.clip_norm, device=device
    )
    read_period = _STEPS_UNREAD_ON_GPU if device.type == "cuda" else 1
    periods = read_period, solver.LOG_PERIOD, solver.CHECKPOINT_PERIOD, solver.TEST_PERIOD
    batches = meter.timed(run.feed.steps(run.start, last - run.start))

    with ProgressBar("training", last, done=run.start) as bar:
        for iteration, batch in enumerate(batches, run.start + 1):
            run.step(batch, schedule(iteration - 1))
            bar.advance()
            signal, finished = stop.agreed(), iteration == last
            reading, logging, saving, testing = (
                finished or (x and iteration % x == 0) for x in periods
            )
            testing = testing or iteration == solver.EARLY_TEST
            if not (reading or logging or saving or testing or signal):
                continue

            meter.add(_judged_outcomes(run, iteration))
            diverged = health.diverged(finished=finished)
            if logging or diverged:
                bar.note(f"loss {meter.report(iteration, schedule(iteration)):.3f}")
            if diverged:
                # A step's loss judges the weights that the step before it left.
                saver.set_aside_from(health.faults[0].iteration - 1)
                raise diagnosis.divergence(run)
            if health.dead:
                raise diagnosis.death(run, iteration)

            if saving or testing or signal:
                run.step.norm_state.adopt_first_ranks()
                if testing:
                    settle_statistics(run.cfg, run.model, partial(run.feed, iteration))
                saver.save(iteration)
                if testing and not (finished or signal):
                    _test(run, saver, stop, iteration)
                meter.restart_clock()
            if signal:
                raise Stopped(signal)


def _judged_outcomes(run: Run, iteration: int) -> list[Outcome]:
    outcomes = run.step.outcomes()
    for number, outcome in enumerate(outcomes, iteration - len(outcomes) + 1):
        if (fault := run.health.add(number, outcome)) and len(run.health.faults) == 1:
            log.warning(f"Step {number} ({diagnosis.images_of(run, number)}): {fault.description}.")
    return outcomes


def _test(run: Run, saver: Saver, stop: StopRequest, iteration: int) -> Scores:
    with stop.at_once():
        scores = run_tests(run.cfg, run.model, run.step.objective.dtype, run.classes, run.test_sets)
    if scores:
        saver.save_if_best(
            iteration, fmean(x["AP"] for tasks in scores.values() for x in tasks.values())
        )
    return scores
