"""Where builds run and engines load. Several GPUs exist here only as values."""

import os

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginesmith.core.devices import Resident, build_slots, choose_device, excess, serving_runtimes
from enginesmith.core.targets import Gpu, Host, Runtime, Target
from enginesmith.system import resources

CPU = Runtime(Target("onnxruntime", "1.30"), can_build=True, can_run=True)


def host_with(capabilities):
    gpus = [Gpu(i, f"GPU-{i}", f"sm {kind}", kind, 2**34) for i, kind in enumerate(capabilities)]
    on_gpus = [
        Runtime(Target("tensorrt", "10.12", g.compute_capability), True, True, g) for g in gpus
    ]
    return Host([CPU, *on_gpus], gpus)


@st.composite
def devices(draw):
    budgets = draw(st.dictionaries(st.integers(0, 3), st.integers(1, 40), min_size=1))
    traits = st.lists(st.tuples(st.integers(1, 15), st.integers(0, 50), st.booleans()), max_size=5)
    return budgets, {
        device: [Resident(f"{device}/{i}", *one) for i, one in enumerate(draw(traits))]
        for device in budgets
    }


def total(residents):
    return sum(resident.size for resident in residents)


def assert_oldest_and_fewest(victims, residents, room):
    gone = [resident for resident in residents if resident.engine in victims]
    stay = [resident for resident in residents if resident.engine not in victims]
    assert all(victim.evictable for victim in gone)
    assert all(v.last_used <= r.last_used for v in gone for r in stay if r.evictable)
    assert not gone or total(stay) + next(r.size for r in gone if r.engine == victims[-1]) > room
    return stay


@given(st.integers(1, 30), devices())
def test_an_engine_is_placed_within_a_budget_if_any_device_can_make_room(size, state):
    budgets, residents = state
    plan = choose_device(size, budgets, residents)
    fixed = {d: total(r for r in residents[d] if not r.evictable) for d in budgets}
    assert (plan is not None) == any(fixed[d] + size <= budgets[d] for d in budgets)
    if plan:
        device, victims = plan
        stay = assert_oldest_and_fewest(victims, residents[device], budgets[device] - size)
        assert total(stay) + size <= budgets[device]
        free = {d: budgets[d] - total(residents[d]) for d in budgets}
        if max(free.values()) >= size:
            assert (victims, free[device]) == ([], max(free.values()))


@given(devices())
def test_a_device_over_its_budget_sheds_the_oldest_but_never_everything(state):
    for device, budget in state[0].items():
        residents = state[1][device]
        stay = assert_oldest_and_fewest(excess(budget, residents), residents, budget)
        assert bool(stay) == bool(residents)
        assert total(stay) <= budget or sum(resident.evictable for resident in stay) <= 1


def test_equal_engines_spread_evenly():
    budgets, residents = dict.fromkeys(range(4), 100), {device: [] for device in range(4)}
    for number in range(12):
        device, _ = choose_device(10, budgets, residents)
        residents[device].append(Resident(str(number), 10, number, True))
    assert [len(held) for held in residents.values()] == [3] * 4


@given(st.lists(st.sampled_from(["8.0", "9.0"]), max_size=5), st.sets(st.integers(0, 4)))
def test_every_kind_of_gpu_can_be_built_for_and_those_set_aside_never_serve(kinds, set_aside):
    host = host_with(kinds)
    cpu, *slots = build_slots(host, set_aside)
    building = [slot.gpu.index for slot in slots]
    serving = {runtime.gpu.index for runtime in serving_runtimes(host, set_aside) if runtime.gpu}
    assert (cpu.gpu, cpu.targets) == (None, (CPU.target,))
    assert len(building) == len(set(building))
    assert {slot.targets[0].device for slot in slots} == set(kinds)
    assert serving == set(range(len(kinds))) - set_aside
    reserved_kinds = {kind for index, kind in enumerate(kinds) if index in set_aside}
    assert serving & set(building) == {i for i in serving if kinds[i] not in reserved_kinds}


def test_rtx_builds_on_the_cpu_only_where_there_is_no_gpu():
    rtx = Runtime(Target("tensorrt-rtx", "1.4"), can_build=True, can_run=False)
    assert [slot.targets for slot in build_slots(Host([CPU, rtx]), ())] == [
        (CPU.target, rtx.target)
    ]
    mixed = Host([*host_with(["9.0"]).runtimes, rtx])
    assert build_slots(mixed, ())[0].targets == (CPU.target,)


def test_a_container_s_limits_stand_in_for_the_host_s(tmp_path):
    whole = (psutil.virtual_memory().total, len(os.sched_getaffinity(0)))
    assert (resources.memory_bytes(tmp_path), resources.core_count(tmp_path)) == whole
    for memory, cpu, expected in [
        ("max", "max 100000", whole),
        ("4096", "50000 100000", (4096, 1)),
    ]:
        (tmp_path / "memory.max").write_text(f"{memory}\n")
        (tmp_path / "cpu.max").write_text(f"{cpu}\n")
        assert (resources.memory_bytes(tmp_path), resources.core_count(tmp_path)) == expected


@pytest.mark.parametrize(
    ("quota", "models", "cores"),
    [(800000, 1, 8), (800000, 3, 3), (800000, 20, 1), (50000, 1, 1), (None, 3, 64)],
)
@pytest.mark.parametrize("version", [1, 2])
def test_models_share_a_container_s_quota(tmp_path, monkeypatch, version, quota, models, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {"cpu.max": f"{quota or 'max'} 100000", "memory.max": 4096}
    if version == 1:
        files = {"cpu/cpu.cfs_quota_us": quota or -1, "cpu/cpu.cfs_period_us": 100000}
        files["memory/memory.limit_in_bytes"] = 4096
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert resources.core_count(tmp_path, shared_by=models) == cores
    assert resources.memory_bytes(tmp_path) == 4096
