"""An OpenTelemetry collector on this machine, which takes OTLP over HTTP and over gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.service import eventually


def attributes(message):
    return {one.key: one.value.string_value or one.value.int_value for one in message.attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.exports = []
        # Cleared, it keeps every export waiting.
        self.answers = threading.Event()
        self.answers.set()
        self.was_asked = threading.Event()
        export = self.Export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["content-length"]))
                export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"

    def Export(self, request, context):
        self.was_asked.set()
        self.answers.wait()
        self.exports.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()

    def spans(self):
        resources = (one for export in self.exports[:] for one in export.resource_spans)
        return [span for one in resources for scope in one.scope_spans for span in scope.spans]

    def children(self, span_id):
        found = [span for span in self.spans() if span.parent_span_id == span_id]
        return sorted(found, key=lambda span: span.start_time_unix_nano)

    def span_under(self, traceparent):
        """Waits for the one span under that header. Its children have been sent before it."""
        _, trace_id, parent, _ = traceparent.split("-")
        (span,) = eventually(lambda: self.children(bytes.fromhex(parent)))
        assert span.trace_id.hex() == trace_id
        return span

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.05], daemon=True).start()
        self._grpc.start()
        return self

    def __exit__(self, *_):
        self.answers.set()
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(None)
