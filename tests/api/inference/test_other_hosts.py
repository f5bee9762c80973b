"""Sequences on hosts that share a database."""

import random
from contextlib import ExitStack

import pytest
from sqlalchemy import select

from enginesmith.catalog.database import Database
from enginesmith.catalog.sequence_claims import SequenceClaims
from enginesmith.catalog.tables import sequence_claims
from enginesmith.ipc.tickets import Tickets
from enginesmith.supervisor.housekeeping import release_abandoned_sequences
from enginesmith.system.processes import memory_file
from enginesmith.system.settings import Settings
from tests.api.inference.test_sequence_guard import is_lost
from tests.runner.test_sequences import STATE, step, total
from tests.support.models import accumulator
from tests.support.operations import NO_GPU
from tests.support.service import Service, eventually, refusal

NAME = "sum"


@pytest.fixture(scope="module")
def shared(postgres, tmp_path_factory):
    blobs = tmp_path_factory.mktemp("blobs")
    return {"database_url": postgres.new_database(), "blob_url": blobs, "environment": NO_GPU}


@pytest.fixture(scope="module")
def hosts(shared, tmp_path_factory):
    with ExitStack() as stack:
        one = stack.enter_context(Service(tmp_path_factory.mktemp("one"), **shared))
        one.deploy(accumulator(), name=NAME, **STATE)
        folder = tmp_path_factory.mktemp("other")
        other = stack.enter_context(Service(folder, "--no-builder", **shared))
        yield one, other
        assert "Traceback" not in one.log + other.log


def test_a_start_on_another_host_ends_the_old_state(hosts):
    one, other = hosts
    step(one, NAME, "moved", 1000, sequence_start=True)
    assert total(step(one, NAME, "moved")) == 1001
    assert total(step(other, NAME, "moved", sequence_start=True)) == 1
    assert total(step(other, NAME, "moved")) == 2
    assert "on another host" in is_lost(step(one, NAME, "moved"))
    is_lost(step(other, NAME, "moved"))  # It has missed a step.


def test_an_end_on_another_host_leaves_nothing_for_the_next_caller(hosts):
    one, other = hosts
    step(one, NAME, "finished", 1000, sequence_start=True)
    is_lost(step(other, NAME, "finished", sequence_end=True))
    is_lost(step(one, NAME, "finished"))


def test_a_sequence_that_wanders_gets_the_right_sum_or_409(hosts):
    chance, host, expected, answered = random.Random(3), 0, None, 0
    for x in range(1, 60):
        host ^= chance.random() < 0.1
        starts = chance.random() < (0.1 if expected else 0.7)
        reply = step(hosts[host], NAME, "wanders", x, sequence_start=starts)
        if reply.is_success:
            expected, answered = x if starts else expected + x, answered + 1
            assert total(reply) == expected
        else:
            is_lost(reply)
            expected = None
    assert answered > 40


def test_with_the_database_down_only_sequences_that_stay_on_their_host_go_on(
    hosts, shared, postgres, tmp_path
):
    with Service(tmp_path, "--no-builder", sequences_stay_on_host=True, **shared) as alone:
        step(alone, NAME, "stays", sequence_start=True)
        step(hosts[0], NAME, "unsure", sequence_start=True)
        postgres.stop()
        try:
            assert total(step(alone, NAME, "stays")) == 2
            assert total(step(alone, NAME, "stays", sequence_start=True)) == 1
            eventually(lambda: step(hosts[0], NAME, "unsure").status_code == 503)
            refused = step(hosts[0], NAME, "unsure", sequence_start=True)
            assert "SEQUENCES_STAY_ON_HOST" in refusal(refused, 503, "database_unavailable")
        finally:
            postgres.start()
    assert total(step(hosts[0], NAME, "unsure", sequence_start=True)) == 1


def test_two_hosts_on_one_sqlite_database(tmp_path):
    with Service(tmp_path, environment=NO_GPU) as one:
        one.deploy(accumulator(), name=NAME, **STATE)
        with Service(tmp_path, "--no-builder", environment=NO_GPU) as other:
            step(one, NAME, 1, 1000, sequence_start=True)
            assert total(step(other, NAME, 1, sequence_start=True)) == 1
            is_lost(step(one, NAME, 1))


def test_claims_of_abandoned_sequences_and_of_dead_hosts_are_deleted(postgres, monkeypatch):
    (database := Database(postgres.new_database())).migrate()
    ours, dead = SequenceClaims(database, "ours"), SequenceClaims(database, "dead")
    in_use, idle, ended = (word.ljust(16) for word in (b"in use", b"idle", b"ended"))

    def claimed():
        with database.read() as connection:
            return set(connection.scalars(select(sequence_claims.c.name)))

    with open(memory_file("tickets"), "rb") as file:
        tickets = Tickets(file.fileno())
        ours.take(in_use, tickets.draw(in_use))
        ours.take(ended, 1)
        dead.take(b"of a dead host", 2)
        with monkeypatch.context() as long_ago:
            long_ago.setattr("time.time", lambda: 1)
            ticket = tickets.draw(idle)
        ours.take(idle, ticket)
        release_abandoned_sequences(Settings(), ours, tickets)
        assert (claimed(), tickets.find(idle)) == ({in_use, b"of a dead host"}, None)
    SequenceClaims(database, "another").renew(forgotten_after=0)
    assert not claimed()
    database.close()
