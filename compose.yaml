# An API, a build worker and Postgres on one GPU host. docs/deployment.md explains the variables.
name: enginesmith

x-environment: &environment
  # The password is not in the URL, where some characters would need escaping.
  ENGINESMITH_DATABASE_URL: postgresql://enginesmith@postgres/enginesmith
  PGPASSWORD: ${POSTGRES_PASSWORD:?Set it to a password for the database}

x-service: &service
  build:
    context: .
    target: gpu
    args:
      EDITION: ${EDITION:-tensorrt}
  depends_on:
    postgres:
      condition: service_healthy
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]
  # Blobs and caches, and the lock by which builds take turns on a GPU.
  volumes:
    - data:/data
  tmpfs:
    - /tmp
  shm_size: 1gb
  ulimits:
    memlock: -1 # For pinned host memory.
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than ENGINESMITH_DRAIN_SECONDS and the exits that follow it.
  stop_grace_period: 45s

services:
  api:
    <<: *service
    command: [serve, --no-builder]
    environment:
      <<: *environment
      ENGINESMITH_ADMIN_KEYS: ${ENGINESMITH_ADMIN_KEYS:?Set it to one or more keys, comma separated}
      ENGINESMITH_INFER_KEYS: ${ENGINESMITH_INFER_KEYS:-}
      # This is the only host. Remove the line before you add another.
      ENGINESMITH_SEQUENCES_STAY_ON_HOST: "true"
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000

  worker:
    <<: *service
    command: [worker]
    environment: *environment
    healthcheck:
      disable: true # It has no port. GET /system lists the workers that are alive.

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: enginesmith
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it to a password for the database}
    volumes:
      - postgres:/var/lib/postgresql/data
    shm_size: 256mb
    healthcheck:
      # Over TCP, as the server that sets up a new volume listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, enginesmith]
      interval: 2s
      retries: 60
    restart: unless-stopped

volumes:
  data:
  postgres:
