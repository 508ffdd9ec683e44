# The team stack. Copy env.example to .env and fill it in, then: docker compose up --build
# Add `--profile gpu` on a machine with NVIDIA's container toolkit.
name: avgtasks

x-s3: &s3
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?set it in .env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in .env}
  AWS_EC2_METADATA_DISABLED: "true"
  MLFLOW_S3_ENDPOINT_URL: http://s3:8333

x-worker: &worker
  # DataLoader workers pass batches through /dev/shm, which Docker limits to 64 MB.
  shm_size: 8gb
  restart: unless-stopped
  environment:
    MLFLOW_TRACKING_URI: http://mlflow:5000
    PREFECT_API_URL: http://prefect:4200/api
    PREFECT_API_AUTH_STRING: ${PREFECT_AUTH:?set it in .env}
    AVGTASKS_CACHE_DIR: /cache
  depends_on:
    mlflow: {condition: service_healthy}
    prefect: {condition: service_healthy}

x-server: &server
  build: {context: .., dockerfile: infra/Dockerfile.server}
  restart: unless-stopped

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/databases.sql}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 3s
      retries: 40

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: server -dir=/data -s3 -volume.max=0 -master.volumeSizeLimitMB=1024
    environment: *s3
    # For presigned URLs, a client on the host needs `127.0.0.1 s3` in /etc/hosts.
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  bucket:
    <<: *server
    restart: on-failure
    environment: *s3
    command: python /app/create_bucket.py
    depends_on: [s3]

  upgrade:
    <<: *server
    restart: "no"
    environment: &database
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://postgres:${POSTGRES_PASSWORD:?}@postgres/mlflow
    command: python /app/upgrade_database.py
    depends_on:
      postgres: {condition: service_healthy}

  mlflow:
    <<: *server
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --artifacts-destination s3://mlflow
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
    environment:
      <<: [*s3, *database]
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      upgrade: {condition: service_completed_successfully}
      bucket: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]
      interval: 5s
      retries: 40

  prefect:
    <<: *server
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://postgres:${POSTGRES_PASSWORD:?}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH:?set it in .env}
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      # Leases kept in memory are lost in a restart, and their slots then stay taken.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_HOME: /prefect
    volumes: ["prefect:/prefect"]
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 40

  cpu-worker:
    <<: *worker
    build:
      context: ..
      dockerfile: infra/Dockerfile.cpu
      args: {TORCH_INDEX_URL: "${CPU_TORCH_INDEX_URL:-}"}
    volumes: ["cpu-cache:/cache"]

  # One worker for each GPU: copy this service and change device_ids.
  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: ..
      dockerfile: infra/Dockerfile.gpu
      args: {TORCH_INDEX_URL: "${GPU_TORCH_INDEX_URL:-}"}
    volumes: ["gpu-cache:/cache"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

configs:
  databases:
    content: |
      CREATE DATABASE mlflow;
      CREATE DATABASE prefect;

volumes: {postgres: {}, s3: {}, prefect: {}, cpu-cache: {}, gpu-cache: {}}
