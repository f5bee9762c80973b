"""Which engines a GPU host must have built again, as after an upgrade. A pure function."""

from collections.abc import Mapping, Sequence

from enginesmith.catalog.inventory import ModelStock, VersionStock
from enginesmith.catalog.records import BuildRecord
from enginesmith.core.targets import Target


def foreign_engines(
    stock: Mapping[str, ModelStock], gpu_targets: Sequence[Target]
) -> list[BuildRecord]:
    """Each is the one that its version should serve. Those of live versions come first."""
    ranked = []
    for model in stock.values() if gpu_targets else ():
        built = [number for number, version in model.versions.items() if version.candidates]
        built.sort(key=lambda n: (n != model.pinned_version, model.versions[n].staged, -n))
        for rank, number in enumerate(built):
            if build := _lacking(model.versions[number], gpu_targets):
                ranked.append((rank, -build.number, build))
    return [build for *_, build in sorted(ranked, key=lambda entry: entry[:2])]


def _lacking(version: VersionStock, gpu_targets: Sequence[Target]) -> BuildRecord | None:
    wanted = version.candidates[0]
    # An older engine with other options, such as one for the CPU, is no substitute.
    alike = [build for build in version.engines if build.options == wanted.options]
    alike = [build for build in alike if not build.staged]
    return None if any(_suits(b, target) for b in alike for target in gpu_targets) else wanted


def _suits(build: BuildRecord, target: Target) -> bool:
    assert build.target is not None
    # One that was built with no GPU is verified only where it first loads.
    was_wrong = build.verification is not None and build.verification.passed is False
    return build.backend != "tensorrt" or (target.runs(build.target) and not was_wrong)
