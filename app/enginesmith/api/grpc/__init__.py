"""The Open Inference Protocol over gRPC. Only a service with a gRPC port imports this."""

import os

# Its fork handlers would run, and print, at each start of a child.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
