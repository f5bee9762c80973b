"""Tells whether an older release, which went by shapes alone, misread a detector."""

from collections.abc import Iterator

from enginesmith.core.fixes import Fix, offer
from enginesmith.doctor.refusal import Refusal
from enginesmith.options.build import BuildOptions
from enginesmith.tasks.detection.build.clues import Clues
from enginesmith.tasks.detection.build.layouts import check_values, read_as
from enginesmith.tasks.detection.build.observed_run import ObservedRun
from enginesmith.tasks.detection.build.presets import usual_pictures
from enginesmith.tasks.detection.build.source import DETRS, SHAPES
from enginesmith.tasks.detection.spec import Detector


def misreadings(
    detector: Detector, options: BuildOptions, observed: ObservedRun, clues: Clues
) -> Iterator[tuple[str, Fix | str]]:
    """Yields each cause of wrong boxes, with what to do about it."""
    layout, evident = detector.layout, observed.evident_layout(clues)
    if evident and evident != layout and options.boxes not in DETRS:
        cause = f"Its outputs are read as {layout}, but they hold {evident}'s {SHAPES[evident]}."
        yield cause, offer("Rebuild it with {}.", boxes=evident)
        return
    try:
        source = read_as(layout, observed, clues, len(detector.labels), with_extras=False)
        check_values(source, observed, clues, is_stated=options.boxes is not None)
    except Refusal as refused:
        yield from ((one.message, one.fix or "") for one in refused.findings)
        return
    usual = usual_pictures(layout, clues)
    if not options.image and (usual.fit or usual.scale):
        cause = "Its pictures are not fitted and scaled as its own library does it."
        yield cause, "Rebuild it, or upload it again."
