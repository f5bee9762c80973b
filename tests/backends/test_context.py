"""How a context reads TensorRT's answers. The native context is a stand-in: it is no GPU run."""

from types import SimpleNamespace
from weakref import WeakSet

import pytest

from enginesmith.backends.interface import RunError
from tests.support.builds import needs_rtx


@needs_rtx
def test_no_working_memory_is_a_failure_only_if_that_call_logged_one():
    from enginesmith.backends.tensorrt.context import MESSAGES, Context, trt

    def fail():
        MESSAGES.log(trt.ILogger.Severity.ERROR, "the shapes do not fit")
        return 0

    native = SimpleNamespace(update_device_memory_size_for_shapes=fail)
    factory = SimpleNamespace(create=lambda: native)
    plan = SimpleNamespace(factory=factory, contexts=WeakSet(), branches_on_data=False)
    context = Context(plan, 0, 0)
    with pytest.raises(RunError, match="the shapes do not fit"):
        context.scratch_size()
    fail()
    native.update_device_memory_size_for_shapes = lambda: 0
    assert context.scratch_size() == 0
