"""The training loop."""

import math
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from detbench.assembly.calibration import settle_statistics
from detbench.config.node import Config
from detbench.console import ProgressBar, log
from detbench.errors import Stopped
from detbench.runs.checkpoint import FINAL, last_checkpoint
from detbench.runs.checkpointer import Checkpointer
from detbench.runs.folder import RunFolder
from detbench.runs.metrics import MetricLogger, announce
from detbench.runtime.allocator import freed_memory_kept
from detbench.runtime.signals import StopRequest, stop_requests
from detbench.training.health import diagnosis
from detbench.training.step import StepMetrics
from detbench.training.validation import Validation
from detbench.workflows.evaluate import Scores
from detbench.workflows.session import open_session
from detbench.workflows.setup import Run, set_up


def train(cfg: Config, *, skip_test: bool = False) -> Scores:
    """Train, or go on with the run in `OUTPUT_DIR`, and then score each of `DATASETS.TEST`."""
    started = time.monotonic()
    with ExitStack() as stack:
        cfg, policy, transcript = stack.enter_context(open_session(cfg))
        folder = stack.enter_context(RunFolder(Path(cfg.OUTPUT_DIR)))
        checkpoint = last_checkpoint(folder.path)
        run = stack.enter_context(closing(set_up(cfg, policy, checkpoint, testing=not skip_test)))
        saver = Checkpointer(
            run.cfg, run.model, run.step.solver, run.health, run.classes, checkpoint
        )
        validate, iteration = Validation(run, saver), run.start
        ended = checkpoint is not None and checkpoint.path.name == FINAL
        del checkpoint  # It is as large as the model and its momentum.
        stack.enter_context(freed_memory_kept())
        folder.claim()
        transcript.path = folder.path / "log.txt"
        with stop_requests(started + 60 * (cfg.SOLVER.MAX_MINUTES or math.inf)) as stop:
            if not ended and _is_due(run, iteration) and not validate.was_done(iteration):
                with stop.at_once():  # The run was stopped between a save and its evaluation.
                    validate(iteration)
            if iteration < run.cfg.SOLVER.MAX_ITER and not validate.stalled(iteration):
                announce(run)
                folder.describe(run.cfg, run.feed)
                iteration = _loop(run, saver, validate, stop)
            else:
                if not ended:  # MAX_ITER was lowered.
                    saver.save(iteration, final=True)
                limit = "EARLY_STOP" if validate.stalled(iteration) else "MAX_ITER"
                log.info(f"The run is complete. Raise SOLVER.{limit}, or use another OUTPUT_DIR.")
            run.close()  # The last evaluation can use the graphs' memory.
            with stop.at_once():
                scores = {} if skip_test else validate(iteration)
                if not scores:
                    validate.report()
        log.info(f"The report is {folder.path / 'report.html'}")
        return scores


def _loop(run: Run, saver: Checkpointer, validate: Validation, stop: StopRequest) -> int:
    """Return the number of steps that the run has taken when it ends."""
    solver, schedule, last = run.cfg.SOLVER, run.schedule, run.cfg.SOLVER.MAX_ITER
    device, health = run.model.device, run.health
    lines = saver.folder / "metrics.jsonl"
    meter = MetricLogger(lines, steps=last, clip_norm=health.clip_norm, device=device)
    read_period = run.policy.metrics_period
    periods = read_period, solver.LOG_PERIOD, solver.CHECKPOINT_PERIOD
    batches = meter.timed(run.feed.steps(run.start, last - run.start))

    with ProgressBar("training", last, done=run.start) as bar:
        for iteration, batch in enumerate(batches, run.start + 1):
            run.step(batch, schedule(iteration - 1))
            bar.advance()
            signal, late = stop.poll(read_period)
            finished, testing = iteration == last or late, _is_due(run, iteration)
            reading, logging, saving = (finished or (x and iteration % x == 0) for x in periods)
            if not (reading or logging or saving or testing or signal):
                continue

            meter.add(_judged_outcomes(run, iteration))
            diverged = health.diverged(finished=finished)
            if logging or diverged:
                bar.note(f"loss {meter.report(iteration, schedule(iteration)):.3f}")
            if diverged:
                # A step's loss judges the weights that the step before it left.
                saver.set_aside_from(health.faults[0].iteration - 1)
                validate.report()
                raise diagnosis.divergence(run)
            if health.dead:
                validate.report()
                raise diagnosis.death(run, iteration)

            if saving or testing or signal:
                run.step.norm_state.adopt_first_ranks()
                if testing or finished:
                    settle_statistics(run.cfg, run.model, partial(run.feed, iteration))
                saver.save(iteration, final=finished)
                if testing and not (finished or signal):
                    with stop.at_once():
                        validate(iteration)
                meter.restart_clock()
            if signal:
                raise Stopped(signal)
            if late and iteration < last:
                log.warning(
                    f"SOLVER.MAX_MINUTES is up at step {iteration} of {last}, before the learning "
                    "rate has fallen all the way. The same command goes on from here."
                )
                break
            if testing and not finished and validate.stalled(iteration):
                log.info(f"Stopping early: AP has not risen since step {saver.best.iteration}")
                saver.save(iteration, final=True)
                break
    return iteration


def _is_due(run: Run, iteration: int) -> bool:
    """Tell whether an evaluation falls on this step."""
    period, early = run.cfg.SOLVER.TEST_PERIOD, run.cfg.SOLVER.EARLY_TEST
    return iteration > 0 and (iteration == early or (period > 0 and iteration % period == 0))


def _judged_outcomes(run: Run, iteration: int) -> list[StepMetrics]:
    outcomes = run.step.outcomes()
    for number, outcome in enumerate(outcomes, iteration - len(outcomes) + 1):
        if (fault := run.health.add(number, outcome)) and len(run.health.faults) == 1:
            log.warning(f"Step {number} ({diagnosis.images_of(run, number)}): {fault.description}.")
    return outcomes
