"""CUDA graphs. pycuda has none, so its streams are captured by cuda-bindings too."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from enginesmith.backends.cuda.bindings import checked

# CUDA 13 dropped the suffix from the calls that know the type of an edge.
_get_edges, _remove_edges, _add_edges = (
    getattr(driver, f"{name}_v2", getattr(driver, name))
    for name in ("cuGraphGetEdges", "cuGraphRemoveDependencies", "cuGraphAddDependencies")
)


class Graph:
    def __init__(self, definition: Any) -> None:
        self._executable = checked(driver.cuGraphInstantiate(definition, 0))

    def launch(self, stream: int) -> None:
        checked(driver.cuGraphLaunch(self._executable, stream))

    def destroy(self) -> None:
        """A launch that is under way still completes."""
        checked(driver.cuGraphExecDestroy(self._executable))


def capture(stream: int, enqueue: Callable[[], bool], early_starts: bool) -> Graph | None:
    """The work that `enqueue` puts on `stream`, or None if that cannot be a graph.

    Without `early_starts`, no kernel starts before those that it follows have ended.
    """
    # Relaxed, so that other threads may go on allocating and polling meanwhile.
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    checked(driver.cuStreamBeginCapture(stream, mode))
    enqueued = enqueue()
    failure, definition = driver.cuStreamEndCapture(stream)
    if failure:
        return None
    is_usable = enqueued and (early_starts or _forbid_early_starts(definition))
    graph = Graph(definition) if is_usable else None
    checked(driver.cuGraphDestroy(definition))
    return graph


def _forbid_early_starts(definition: Any) -> bool:
    """Makes programmatic edges ordinary ones. CUDA refuses that in a graph that allocates."""
    if not (count := _get_edges(definition)[-1]):
        return True
    failure, sources, targets, kinds, _ = _get_edges(definition, count)
    return not failure and not any(
        _remove_edges(definition, [source], [target], [kind], 1)[0]
        or _add_edges(definition, [source], [target], [driver.CUgraphEdgeData()], 1)[0]
        for source, target, kind in zip(sources, targets, kinds, strict=True)
        if kind.type
    )
