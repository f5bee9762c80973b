"""The table of the sequences' tickets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.ipc import tickets as module
from enginesmith.ipc.tickets import Tickets
from enginesmith.system.processes import memory_file


def in_one_bucket(number):
    return bytes(4) + (b"name %07d" % number)


@pytest.fixture
def tickets():
    with open(memory_file("tickets"), "rb") as file:
        yield Tickets(file.fileno())


@given(st.lists(st.tuples(st.sampled_from(["draw", "revoke", "use"]), st.integers(0, 99))))
def test_only_the_newest_ticket_is_in_force_and_none_returns(actions):
    with open(memory_file("tickets"), "rb") as file:
        tickets, drawn, in_force = Tickets(file.fileno()), [], {}
        names = [in_one_bucket(number) for number in range(4)]
        for action, choice in actions:
            if action == "draw" or not drawn:
                name = names[choice % len(names)]
                in_force[name] = tickets.draw(name)
                drawn.append((name, in_force[name]))
            elif action == "use":
                tickets.note_use(*drawn[choice % len(drawn)], replica=choice)
            else:
                tickets.revoke(*(old := drawn[choice % len(drawn)]))
                in_force = {name: one for name, one in in_force.items() if (name, one) != old}
            found = filter(None, map(tickets.find, names))
            assert {entry.name: entry.ticket for entry in found} == in_force


def test_a_full_bucket_forgets_its_longest_idle_sequence(tickets, monkeypatch):
    monkeypatch.setattr(module.time, "time", lambda: now)
    names, now = [in_one_bucket(number) for number in range(33)], 1
    first = tickets.draw(names[0])
    for name in names[1:]:
        now += 2
        tickets.note_use(names[0], first, replica=1)
        now -= 1
        tickets.draw(name)
    assert [name for name in names if tickets.find(name) is None] == [names[1]]
