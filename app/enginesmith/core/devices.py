"""Decides which GPU builds, which serves, and which engines make room, in pure functions."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from enginesmith.core.targets import Backend, Gpu, Host, Runtime, Target

T = TypeVar("T")

MAX_REPLICAS = 16


@dataclass(frozen=True)
class BuildSlot:
    """A device that builds, and the targets that it builds for."""

    gpu: Gpu | None
    targets: tuple[Target, ...]


@dataclass(frozen=True)
class Resident(Generic[T]):
    """An engine that holds memory on a device."""

    engine: T
    size: int
    last_used: float
    evictable: bool


def build_slots(host: Host, build_gpus: Collection[int]) -> list[BuildSlot]:
    """Returns one slot for the CPU, and one for each GPU that may build."""
    on_gpus = [(runtime.gpu, runtime.target) for runtime in host.running("tensorrt") if runtime.gpu]
    reserved = {target for gpu, target in on_gpus if gpu.index in build_gpus}
    # An engine is built on the kind of GPU that will run it, so a kind with no GPU
    # set aside goes on building where it serves.
    slots = [
        BuildSlot(gpu, tuple(runtime.target for runtime in host.runtimes if runtime.gpu == gpu))
        for gpu, target in on_gpus
        if gpu.index in build_gpus or target not in reserved
    ]
    on_cpu = tuple(
        runtime.target
        for runtime in host.runtimes
        if runtime.can_build and not runtime.gpu
        if runtime.target.backend != "tensorrt" or not slots
    )
    return [BuildSlot(None, on_cpu), *slots]


def serving_runtimes(host: Host, build_gpus: Collection[int]) -> list[Runtime]:
    return [
        runtime
        for runtime in host.runtimes
        if runtime.can_run and not (runtime.gpu and runtime.gpu.index in build_gpus)
    ]


def serving_gpu_targets(host: Host, build_gpus: Collection[int], backend: Backend) -> list[Target]:
    runtimes = serving_runtimes(host, build_gpus)
    return [one.target for one in runtimes if one.gpu and one.target.backend == backend]


def choose_device(
    size: int, budgets: Mapping[int, int], residents: Mapping[int, Sequence[Resident[T]]]
) -> tuple[int, list[T]] | None:
    """Returns the device for an engine of `size` and those to evict first, or None if none has
    room.

    The emptiest device wins; where all are full, the one whose victims were used longest ago.
    """
    choices = []
    for device, budget in budgets.items():
        present = residents.get(device, ())
        free = budget - sum(resident.size for resident in present)
        victims: list[Resident[T]] = []
        for resident in sorted(present, key=lambda resident: resident.last_used):
            if free < size and resident.evictable:
                victims.append(resident)
                free += resident.size
        if free >= size:
            cost = (victims[-1].last_used if victims else float("-inf"), -free)
            choices.append((cost, device, [victim.engine for victim in victims]))
    return min(choices)[1:] if choices else None


def first_misfit(
    needs: Sequence[tuple[int, Mapping[int, int]]], residents: Mapping[int, Sequence[Resident[T]]]
) -> int | None:
    """Places engines one after another, and returns the index of the first that finds no room.

    Each of `needs` is an engine's size, and the budgets of the devices that can run it.
    """
    taken: Counter[int] = Counter()
    for index, (size, budgets) in enumerate(needs):
        left = {device: budget - taken[device] for device, budget in budgets.items()}
        if (plan := choose_device(size, left, residents)) is None:
            return index
        taken[plan[0]] += size
    return None


def excess(budget: int, residents: Sequence[Resident[T]]) -> list[T]:
    """Returns the engines to evict from a device that is over its budget.

    The one used last stays.
    """
    over, victims = sum(resident.size for resident in residents) - budget, []
    for resident in sorted(residents, key=lambda resident: resident.last_used)[:-1]:
        if over > 0 and resident.evictable:
            victims.append(resident.engine)
            over -= resident.size
    return victims
