"""When a canary ends by itself."""

import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from enginesmith.core.trials import Trial
from enginesmith.ipc.routes import ModelRoutes
from enginesmith.ipc.usage import ANSWERED, Usage
from enginesmith.supervisor import canaries


def outcomes(failed, asked):
    return Counter({"runner_lost": failed, ANSWERED: asked - failed})


@pytest.mark.parametrize(
    ("canary", "control", "ends"),
    [
        ((5, 5), (0, 45), True),
        ((4, 4), (0, 1000), False),
        ((50, 50), (0, 0), False),
        ((30, 1000), (9, 9000), True),
        ((6, 100), (10, 900), False),
        ((1500, 10_000), (9000, 90_000), False),
        ((100, 100), (900, 900), False),
    ],
)
def test_only_a_clear_difference_ends_it(canary, control, ends):
    assert bool(canaries.verdict(outcomes(*canary), outcomes(*control))) == ends


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("mistakes", [0.01, 0.3, 0.9])
def test_clients_mistakes_do_not_end_it_however_often_it_is_judged(share, mistakes):
    for seed in range(20):
        generator, canary, control = random.Random(seed), Counter(), Counter()
        for _ in range(500):
            side = canary if generator.random() < share else control
            side["wrong_rank" if generator.random() < mistakes else ANSWERED] += 1
            assert canaries.verdict(canary, control) is None


CANARY = Trial(2, 0.1, None, datetime.now(UTC))


def watched(share):
    usage, watch = {1: Usage(), 2: Usage()}, canaries.CanaryWatch()
    routes = ModelRoutes(1, {}, canary=Trial(2, share, None, CANARY.started_at))
    return usage, lambda: watch.failing({"m": routes}, {"m": usage})


def test_an_earlier_canarys_failures_are_not_held_against_it():
    usage, failing = watched(0.1)
    usage[2].in_trial("canary", CANARY).record("runner_lost", 100)
    assert not failing()
    usage[1].in_trial("control", CANARY).record(ANSWERED, 90)
    usage[2].in_trial("canary", CANARY).record(ANSWERED, 10)
    assert not failing()


def test_sequences_that_it_took_over_midway_are_not_held_against_it():
    usage, failing = watched(0.1)
    failing()
    usage[1].in_trial("control", CANARY).record(ANSWERED, 90)
    usage[2].in_trial("canary", CANARY).record("sequence_lost", 10)
    assert failing() == {}
    usage[2].in_trial("canary", CANARY).record("runner_lost", 6)
    assert "failed 6 of 6 requests" in failing()["m"]


def test_one_that_takes_every_request_is_held_against_the_live_versions_record():
    usage, failing = watched(1)
    assert not failing()
    usage[2].in_trial("canary", CANARY).record("runner_lost", 10)
    assert "failed 10 of 10 requests, most often with runner_lost" in failing()["m"]


def test_a_long_good_record_does_not_hide_new_failures(monkeypatch):
    usage, failing = watched(0.5)
    failing()
    for version, role in ((1, "control"), (2, "canary")):
        usage[version].in_trial(role, CANARY).record(ANSWERED, 10**6)
        usage[version].in_trial(role, CANARY).record("wrong_rank", 10**4)
    later = canaries.time.monotonic() + 3600
    monkeypatch.setattr(canaries.time, "monotonic", lambda: later)
    assert not failing()
    usage[1].in_trial("control", CANARY).record(ANSWERED, 20)
    usage[2].in_trial("canary", CANARY).record("out_of_memory", 20)
    assert "failed 20 of 20" in failing()["m"]
