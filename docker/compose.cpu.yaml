# With no GPU: docker compose -f compose.yaml -f docker/compose.cpu.yaml up --build
services:
  api:
    build:
      target: cpu
    deploy: !reset null
  worker:
    build:
      target: cpu
    deploy: !reset null
