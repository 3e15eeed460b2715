# One node of a reelq cluster. See docs/guides/docker.md.
#
#   for name in ADMIN_KEY STORE_SECRET; do echo "REELQ_$name=$(openssl rand -hex 24)"; done > .env
#   docker compose up               # with a GPU worker
#   docker compose up worker-cpu    # without a GPU
name: reelq

x-without-torch: &without-torch
  build: { context: ., target: api }
  init: true

x-store-keys: &store-keys
  AWS_ACCESS_KEY_ID: reelq
  # Anyone on this machine can reach the store, and every worker holds this, so it has no default.
  AWS_SECRET_ACCESS_KEY: ${REELQ_STORE_SECRET:?set it to a long random text, not the admin key}

x-settings: &settings
  <<: *store-keys
  AWS_ENDPOINT_URL: http://store:8333
  AWS_DEFAULT_REGION: us-east-1
  REELQ_DATABASE_URL: postgresql://reelq:${POSTGRES_PASSWORD:-reelq}@postgres:5432/reelq
  REELQ_REDIS_URL: redis://redis:6379/0
  REELQ_STORAGE_URL: s3://reelq/clips
  # A signature covers the host name, so links are signed for the one that clients use.
  REELQ_STORAGE_PUBLIC_URL: ${REELQ_STORAGE_PUBLIC_URL:-http://127.0.0.1:8333}
  REELQ_PUBLIC_URL: ${REELQ_PUBLIC_URL:-http://127.0.0.1:8000}
  REELQ_RETENTION_DAYS: ${REELQ_RETENTION_DAYS:-}

x-worker: &worker
  build: .
  init: true
  restart: unless-stopped
  environment:
    <<: *settings
    HF_TOKEN: ${HF_TOKEN:-}
    REELQ_GRACE_SECONDS: "240"
  # Longer than the worker's own grace, so that it hands its job back before it is killed.
  stop_grace_period: 270s
  # Ranks exchange tensors through /dev/shm.
  shm_size: 16gb
  volumes:
    - cache:/home/reelq/.cache
    - hub:/home/reelq/.cache/huggingface
  depends_on:
    api: { condition: service_healthy }

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: reelq
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-reelq}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # Over TCP: while it sets itself up, the server already answers on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, reelq]
      interval: 2s
      retries: 30

  redis:
    image: redis:8
    restart: unless-stopped
    # It carries only wake-ups, so there is nothing to save.
    command: [redis-server, --save, ""]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

  store:
    # The tests run 4.09, since conda-forge lacks this. An older server must not open its volume.
    image: chrislusf/seaweedfs:4.21
    restart: unless-stopped
    command:
      - server
      - -s3
      - -dir=/data
      # Only the S3 port checks signatures, so the others stay on the container's loopback.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -volume.preStopSeconds=0
    environment: *store-keys
    ports:
      - 127.0.0.1:8333:8333
    volumes:
      - store:/data
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 30

  migrate:
    <<: *without-torch
    command: [migrate]
    environment: *settings
    depends_on:
      postgres: { condition: service_healthy }

  api:
    <<: *without-torch
    restart: unless-stopped
    command: [api, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      REELQ_ADMIN_KEY: ${REELQ_ADMIN_KEY:?set it to a long random text}
      REELQ_WEBHOOK_ALLOW: ${REELQ_WEBHOOK_ALLOW:-}
      REELQ_NODE_PRICE: ${REELQ_NODE_PRICE:-}
      REELQ_CORS_ORIGINS: ${REELQ_CORS_ORIGINS:-}
      REELQ_LLM_URL: ${REELQ_LLM_URL:-}
      REELQ_LLM_MODEL: ${REELQ_LLM_MODEL:-}
      REELQ_LLM_KEY: ${REELQ_LLM_KEY:-}
    ports:
      - 127.0.0.1:8000:8000
    depends_on:
      migrate: { condition: service_completed_successfully }
      redis: { condition: service_healthy }
      store: { condition: service_healthy }
    healthcheck:
      # Not /health: that waits for a worker, and the workers wait for this.
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/health/live")
      interval: 5s
      retries: 20

  worker:
    <<: *worker
    command: [worker, "${REELQ_MODEL:-nvidia/Cosmos3-Nano}"]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  worker-cpu:
    <<: *worker
    profiles: [cpu]
    command: [worker, "${REELQ_MODEL:-demo}", --device, cpu]

volumes:
  postgres:
  store:
  cache:
  hub:
