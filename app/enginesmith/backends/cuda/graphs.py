"""CUDA graphs. pycuda has none, so its streams are captured by cuda-bindings too."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from enginesmith.backends.cuda.bindings import checked
from enginesmith.backends.interface import DeviceError

# CUDA 13 dropped the suffix from the calls that know the type of an edge.
_get_edges, _remove_edges, _add_edges = (
    getattr(driver, f"{name}_v2", getattr(driver, name))
    for name in ("cuGraphGetEdges", "cuGraphRemoveDependencies", "cuGraphAddDependencies")
)
_NESTING = (
    driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_GRAPH,
    driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL,
)


class NotCaptured(Exception):
    """The work cannot be a graph. If the device has failed, a plain run will show it."""


class Graph:
    def __init__(self, stream: int, enqueue: Callable[[], bool], dependent_launch: bool) -> None:
        """Captures the work that `enqueue` puts on `stream`. Raises NotCaptured.

        Without `dependent_launch`, no kernel starts before those that it follows have ended.
        """
        # Relaxed, so that other threads may go on allocating and polling meanwhile.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(driver.cuStreamBeginCapture(stream, mode))
        try:
            is_enqueued = enqueue()
        finally:
            failure, definition = driver.cuStreamEndCapture(stream)
        if failure:
            raise NotCaptured(failure.name)
        try:
            if not is_enqueued:
                raise NotCaptured("the run was refused")
            if not dependent_launch:
                _refuse_nested_graphs(definition)
                _forbid_dependent_launch(definition)
            self._executable = checked(driver.cuGraphInstantiate(definition, 0))
        except DeviceError as error:
            raise NotCaptured(str(error)) from None
        finally:
            checked(driver.cuGraphDestroy(definition))

    def launch(self, stream: int) -> None:
        checked(driver.cuGraphLaunch(self._executable, stream))

    def destroy(self) -> None:
        """Frees the graph. A launch that is under way still completes."""
        checked(driver.cuGraphExecDestroy(self._executable))


def _refuse_nested_graphs(definition: Any) -> None:
    """Raises NotCaptured, as most drivers give no way to reach a conditional graph's edges."""
    checked(counted := driver.cuGraphGetNodes(definition))
    nodes = checked(driver.cuGraphGetNodes(definition, counted[-1])) if counted[-1] else ()
    if any(checked(driver.cuGraphNodeGetType(node)) in _NESTING for node in nodes):
        raise NotCaptured("it holds a nested graph")


def _forbid_dependent_launch(definition: Any) -> None:
    """Makes programmatic edges ordinary ones. CUDA refuses that in a graph that allocates."""
    checked(counted := _get_edges(definition))
    if not (count := counted[-1]):
        return
    checked(edges := _get_edges(definition, count))
    for source, target, kind in zip(*edges[1:4], strict=True):
        if kind.type:
            checked(_remove_edges(definition, [source], [target], [kind], 1))
            checked(_add_edges(definition, [source], [target], [driver.CUgraphEdgeData()], 1))
