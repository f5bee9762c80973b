"""When a context runs plainly, and when as a graph. tests/gpu shows what the graphs compute."""

from unittest.mock import Mock

import pytest

from enginesmith.backends.cuda.graphs import NotCaptured
from enginesmith.backends.interface import RunError
from tests.support.builds import needs_rtx

pytestmark = needs_rtx


class Watched:
    def __init__(self, monkeypatch):
        from enginesmith.backends.tensorrt import context

        self.graphs, self.steps = Mock(), []
        self.graphs.return_value.launch = lambda _: self.steps.append("graph")
        monkeypatch.setattr(context, "Graph", self.graphs)
        self.context = context.Context(Mock(inputs=[Mock()]), profile=0, stream=0)
        self.context.native.execute_async_v3 = self.execute

    def execute(self, _stream):
        self.steps.append("plain")
        return self.runs

    def run(self, rows=1, scratch=256, captures=True, runs=True):
        self.graphs.side_effect = None if captures else NotCaptured("no")
        self.steps, self.runs = [], runs
        self.context.set_shapes(((rows,),))
        self.context.set_scratch(Mock(address=scratch, size=1))
        self.context.enqueue_in_order()
        return self.steps


@pytest.fixture
def watched(monkeypatch):
    return Watched(monkeypatch)


def test_a_plain_run_comes_first_only_after_a_change(watched):
    assert watched.run() == ["plain", "graph"]
    assert watched.run() == ["graph"]
    assert watched.run(rows=2) == ["plain", "graph"]
    assert watched.run(rows=2, scratch=512) == ["plain", "graph"]


def test_a_passing_failure_does_not_end_the_use_of_graphs(watched):
    watched.run()
    with pytest.raises(RunError):
        watched.run(captures=False, runs=False)
    assert watched.run(captures=False) == ["plain"]
    assert watched.run() == ["graph"]


def test_a_run_with_no_graph_is_kept_in_order_by_a_profiler(watched):
    native = watched.context.native
    native.profiler = None
    watched.run()
    assert native.profiler is None
    watched.run(captures=False)
    assert (native.profiler is not None, native.enqueue_emits_profile) == (True, False)


def test_a_run_that_was_never_captured_is_tried_once(watched, caplog):
    watched.run(captures=False)
    assert watched.run(rows=2) == ["plain"]
    assert caplog.text.count("no graph") == 1
