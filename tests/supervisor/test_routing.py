"""What serves, for any mix of engines' states."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from enginesmith.catalog.inventory import ModelStock, VersionStock
from enginesmith.supervisor.routing import EngineState, route_model

READY, UNLOADED = EngineState("ready", addresses=("runner",)), EngineState("unloaded")
SOUND = [READY, UNLOADED, EngineState("loading")]
RETRIED = [EngineState(state, "It failed.", failed=True) for state in ("unloaded", "loading")]
UNAVAILABLE = [EngineState("unavailable", "No."), EngineState("unavailable", "No.", failed=True)]

VERSIONS = st.lists(
    st.lists(st.sampled_from(SOUND + RETRIED + UNAVAILABLE), max_size=3), min_size=1, max_size=4
)


def route(versions, previous=None, pinned=None, active_build=None, staged=()):
    """`versions` holds the states of each one's engines, newest first."""
    stock = {}
    for number, states in enumerate(versions, 1):
        engines = [
            SimpleNamespace(
                target=None,
                id=f"{number}.{age}",
                backend="tensorrt",
                signature=None,
                precision=None,
                state=state,
                repeats=lambda other: False,
                staged=f"{number}.{age}" in staged,
            )
            for age, state in enumerate(states)
        ]
        stock[number] = VersionStock(active_build, engines, "newest", "failed", number in staged)
    routes, successors = route_model(ModelStock(pinned, False, stock), lambda b: b.state, previous)
    return routes, [build.id for build in successors]


@given(VERSIONS, st.integers(0, 4))
def test_what_is_ready_is_displaced_only_by_what_is_ready(versions, previous):
    routes, _ = route(versions, previous)
    for number, states in enumerate(versions, 1):
        if READY in states:
            assert routes.versions[number].build == f"{number}.{states.index(READY)}"
            if number == previous:
                assert routes.versions[routes.live_version].state == "ready"


@given(VERSIONS, st.integers(0, 4))
def test_an_engine_that_failed_to_load_never_goes_live_before_a_sound_one(versions, previous):
    routes, _ = route(versions, previous)
    everything = {state for states in versions for state in states}
    if everything <= set(UNAVAILABLE):
        assert routes.live_version is None
    elif everything & set(SOUND):
        assert routes.live_build not in routes.failures
        assert routes.versions[routes.live_version].state != "unavailable"


@given(VERSIONS, st.integers(0, 4))
def test_a_pin_holds_whatever_the_states(versions, previous):
    assert route(versions, previous, pinned=1)[0].live_version == 1


def test_the_newest_loads_behind_what_serves_and_at_once_if_nothing_does():
    routes, successors = route([[READY], [UNLOADED]], previous=1)
    assert (routes.live_version, successors) == (1, ["2.0"])
    routes, successors = route([[UNLOADED], [UNLOADED]], previous=1)
    assert (routes.live_version, successors) == (2, [])
    routes, successors = route([[RETRIED[0], READY]])
    assert (routes.live_build, successors) == ("1.1", ["1.0"])
    routes, successors = route([[READY, UNLOADED]], active_build="1.1")
    assert (routes.live_build, successors) == ("1.1", [])


@given(VERSIONS, st.integers(0, 4), st.sets(st.sampled_from([1, 2, 3, 4, "1.0", "2.0", "2.1"])))
def test_what_is_staged_is_never_live_and_can_always_be_named(versions, previous, staged):
    routes, _ = route(versions, previous, staged=staged)
    assert routes.live_version not in staged
    assert not {one.build for one in routes.versions.values()} & staged
    for number, states in enumerate(versions, 1):
        for age, state in enumerate(states):
            version, named = routes.of_build(f"{number}.{age}")
            assert (version, named.state) == (number, state.state)
