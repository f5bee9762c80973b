# Adds gRPC: docker compose -f compose.yaml -f docker/compose.grpc.yaml up
services:
  api:
    environment:
      ENGINESMITH_GRPC_PORT: "8001"
    ports:
      - ${PUBLISH_GRPC:-127.0.0.1:8001}:8001
