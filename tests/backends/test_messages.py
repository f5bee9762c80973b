"""TensorRT's logger."""

from tests.support.builds import needs_rtx


@needs_rtx
def test_a_cleared_error_is_no_later_calls_reason():
    from enginesmith.backends.tensorrt.messages import Messages, trt

    messages = Messages()
    messages.log(trt.ILogger.Severity.ERROR, "of an earlier build")
    messages.clear()
    messages.log(trt.ILogger.Severity.ERROR, "of this call")
    assert messages.take_errors() == "of this call"
