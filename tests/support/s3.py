"""An S3 server of the tests' own, on loopback, with dummy keys."""

import json
import re
import select
import socket
import socketserver
import threading
import uuid
from contextlib import contextmanager, suppress

from obstore.exceptions import BaseError
from obstore.store import S3Store

from enginesmith.catalog.blob_store import MARK_NAME
from tests.support.programs import free_ports, server
from tests.support.service import eventually

BUCKET, KEY, SECRET = "blobs", "dummy-key", "dummy-secret"
_DELETE = re.compile(rb"DELETE |POST \S*\?delete")


def aws_variables(port):
    """Complete, so that a client never looks elsewhere for an endpoint or keys."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }


class S3:
    def __init__(self, port):
        self.port = port

    def new_url(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex}/blobs"

    def client(self, url):
        return S3Store.from_url(
            url,
            endpoint=f"http://127.0.0.1:{self.port}",
            access_key_id=KEY,
            secret_access_key=SECRET,
            region="us-east-1",
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def keys(self, url):
        return {entry["path"] for entry in self.client(url).list().collect()} - {MARK_NAME}


@contextmanager
def seaweedfs(folder):
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [
        *("-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *(
            "-master.peers=none",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=32",
            "-volume.minFreeSpace=10MiB",
        ),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with server(folder, "weed", "server", *flags) as process:
        s3 = S3(ports["s3.port"])

        def takes_writes():
            assert process.poll() is None
            with suppress(BaseError, OSError):
                return s3.client(f"s3://{BUCKET}").put("ready", bytes(2**20))

        eventually(takes_writes)
        yield s3


class Link(socketserver.ThreadingTCPServer):
    """A way to `port` that can fail: `state` is "up", "down" (it hangs up) or "silent".

    While `deletes_pass` is clear, a delete waits here, and sets `delete_waits`.
    """

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self.state = "up"
        self.deletes_pass, self.delete_waits = threading.Event(), threading.Event()
        self.deletes_pass.set()
        self._target = port
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, client, _address):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as target:
            while True:
                source = select.select([client, target], [], [])[0][0]
                if not (data := source.recv(2**16)) or self.state == "down":
                    return
                if _DELETE.match(data) and not self.deletes_pass.is_set():
                    self.delete_waits.set()
                    self.deletes_pass.wait()
                if self.state == "up":
                    (target if source is client else client).sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
