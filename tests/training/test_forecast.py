"""The estimate of a run's time, on a clock that the test sets."""

import math
from types import SimpleNamespace

import pytest

from detbench.training import forecast

STEP_SECONDS, BODY_SECONDS = 1, 4
STEPS, IMAGES, TEST_IMAGES = 100, 40, 10


@pytest.mark.parametrize(
    ("stores", "is_new", "body_runs"),
    [(True, True, IMAGES + TEST_IMAGES), (True, False, 0), (False, True, 2 * STEPS + TEST_IMAGES)],
)
def test_it_counts_the_body_once_for_each_view_that_must_run(
    stores, is_new, body_runs, monkeypatch
):
    body = SimpleNamespace(views_asked=0, views_run=0, seconds_run=0, can_store=lambda _: stores)
    run = SimpleNamespace(
        cfg=SimpleNamespace(SOLVER=SimpleNamespace(MAX_ITER=STEPS, TEST_PERIOD=0, IMS_PER_BATCH=2)),
        start_iteration=0,
        frozen_body=body,
        test_sets=[range(TEST_IMAGES)],
        loader=SimpleNamespace(distinct_views=IMAGES if stores else math.inf),
    )
    clock = SimpleNamespace(perf_counter=lambda: now)
    monkeypatch.setattr(forecast, "time", clock)
    estimate, totals = forecast.Forecast(run), []
    for step in range(1, STEPS + 1):
        body.views_asked += 2
        body.views_run += 2 * (is_new and (not stores or body.views_asked <= IMAGES))
        body.seconds_run = body.views_run * BODY_SECONDS
        now = step * STEP_SECONDS + body.seconds_run
        if (left := estimate.seconds_left(step)) is not None:
            totals.append(now + left)
    expected = (STEPS + TEST_IMAGES / 2) * STEP_SECONDS + body_runs * BODY_SECONDS
    assert totals == pytest.approx([expected] * (STEPS - 9))


def test_the_brief_log_gives_the_time(cli, arguments, shapes):
    printed = cli("train", "--data", shapes, *arguments({"SOLVER.MAX_ITER": 11}), "--skip-test")
    assert printed.out.count("Time: a minute or less") == 1
