# With no GPU: docker compose -f compose.yaml -f docker/compose.cpu.yaml up --build
# A CPU pins no memory, so the containers need no raised limit, which some hosts refuse.
services:
  api:
    build:
      target: cpu
    deploy: !reset null
    ulimits: !reset null
  worker:
    build:
      target: cpu
    deploy: !reset null
    ulimits: !reset null
