"""The simulation behind `reelq plan --interactive-per-hour`, and the mixes that it ranks."""

import json
import math
import shlex

import pytest
from typer.testing import CliRunner

from reelq.bench.planning import mixes
from reelq.bench.planning.simulation import Times, simulate
from reelq.cli.main import app

WIDE, NARROW = Times(4, 1000, 0.049, 1, 0), Times(1, 1000, 0.179, 1, 0)


def plan(monkeypatch, flags):
    monkeypatch.setattr(mixes, "JOBS_TIMES_GPUS", 8 * 300)
    return CliRunner().invoke(app, ["plan", *flags.split()])


def test_one_replica_is_the_queue_of_the_textbook():
    """In M/D/1, a share of (1 - load) * exp(rate * t) waits at most t, for t up to a job's time.

    With its least share for the paused job, each job takes a tenth of the replica's time more.
    """
    rate, service = 12 / 3600, WIDE.busy / 0.9
    wait = math.log(0.95 / (1 - rate * service)) / rate
    outcome = simulate([WIDE], rate * 3600, 20_000)
    assert outcome.p95_seconds == pytest.approx(WIDE.busy + wait, rel=0.02)
    assert outcome.clips_an_hour == pytest.approx(3600 / WIDE.busy)


def test_narrow_replicas_take_what_the_wide_one_cannot_and_no_gpu_idles():
    assert simulate([WIDE], 80, 2000).p95_seconds == math.inf
    outcome = simulate([WIDE, *[NARROW] * 4], 80, 500)
    assert NARROW.busy < outcome.p95_seconds < 1.1 * NARROW.busy
    assert outcome.clips_an_hour == pytest.approx(3600 / WIDE.busy + 4 * 3600 / NARROW.busy)


def test_a_mix_keeps_the_throughput_of_8x1_at_under_half_its_latency(monkeypatch):
    answer = json.loads(
        plan(monkeypatch, "--interactive-per-hour 6 --max-latency 90 --json").stdout
    )
    elastic, best, *_, single = answer["layouts"]
    assert shlex.split(answer["launch"])[-3:] == ["--replicas", "8", "--elastic"]
    assert elastic["interactive_p95_seconds"]["value"] < best["interactive_p95_seconds"]["value"]
    assert shlex.split(best["launch"])[-2:] == ["--mix", "1xcfg2-ulysses2,4x1"]
    assert (best["replicas"], single["layout"], single["meets_latency"]) == (5, "single", False)
    throughput, p95 = (
        best[name]["value"] / single[name]["value"]
        for name in ("video_seconds_per_node_hour", "interactive_p95_seconds")
    )
    assert throughput > 0.96 and p95 < 0.5
    assert best["interactive_p95_seconds"]["source"] == "simulated"


def test_a_team_waits_for_the_last_step_of_its_replicas():
    """Of two replicas that are out of phase, the later one has 2/3 of a step left on average."""
    lone, rate = Times(1, 1000, 9, 9, 0), 0.5
    outcomes = [
        simulate([lone] * 2, rate, 1, seed, teams={range(2): Times(2, 1, 0, 0, 0)})
        for seed in range(400)
    ]
    waits = [outcome.p95_seconds for outcome in outcomes]
    assert sum(waits) / len(waits) == pytest.approx(6, rel=0.05)


def test_no_elastic_node_is_planned_where_one_gpu_cannot_hold_the_model(monkeypatch):
    result = plan(monkeypatch, "--model super --interactive-per-hour 1")
    assert "reelq serve" in result.stdout and "elastic" not in result.stdout


def test_a_rate_that_no_layout_can_serve_is_refused(monkeypatch):
    result = plan(monkeypatch, "--gpus 2 --interactive-per-hour 1000")
    assert "piles up" in result.stdout and "reelq serve" not in result.stdout
    assert "No layout keeps up with 1000" in result.exception.message
