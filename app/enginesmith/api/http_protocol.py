"""Uvicorn's HTTP, with a short cut for large bodies and our form of errors."""

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from enginesmith.errors import ServiceError

# A handler may put a function here, in its scope, to take the rest of the body as it arrives.
# If that raises a ServiceError, the error takes its place and the handler is woken.
BODY_SINK = "enginesmith.body_sink"


class Protocol(HttpToolsProtocol):
    def on_body(self, body: bytes) -> None:
        # Through `receive`, each chunk would be copied twice more, and pause the socket.
        scope: dict[str, object] = self.scope  # type: ignore[assignment]
        sink = scope.get(BODY_SINK)
        if callable(sink):
            try:
                sink(body)
            except ServiceError as error:
                scope[BODY_SINK] = error
                super().on_body(b"")
        else:
            super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        body = orjson.dumps({"error": "The request is not valid HTTP/1.1.", "code": "bad_request"})
        self.transport.write(
            b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\n"
            b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        self.transport.close()
