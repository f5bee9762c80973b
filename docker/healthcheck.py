"""The image's health check: exits with 0 if this container's service is ready."""

import http.client
import os
import sys

port = int(os.environ.get("ENGINESMITH_PORT", "").strip() or 8000)
connection = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
try:
    connection.request("GET", "/health/ready")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"Nothing answers on port {port}: {error}")
sys.exit(0 if status == 200 else f"/health/ready answered {status}")
