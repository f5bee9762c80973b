"""The image's health check: exits with 0 if this container's service is ready."""

import http.client
import os
import ssl
import sys

port = int(os.environ.get("ENGINESMITH_PORT", "").strip() or 8000)
if os.environ.get("ENGINESMITH_SSL_CERTFILE", "").strip():
    # The certificate names the public host, and this sends nothing secret to the container itself.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=4, context=tls)
else:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
try:
    connection.request("GET", "/health/ready")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"Nothing answers on port {port}: {error}")
sys.exit(0 if status == 200 else f"/health/ready answered {status}")
