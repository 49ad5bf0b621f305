# Build a model, then serve the repository. From the project's root:
#   docker compose -f docker/compose.yaml run --rm build --model examples/numpy_function.py
#   docker compose -f docker/compose.yaml up --build serve
# For a GPU, add -f docker/compose.gpu.yaml. Paths are relative to this file's folder.
name: build-repo

services:
  build:
    profiles: [build]
    build:
      context: ..
      dockerfile: docker/builder.Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-nvcr.io/nvidia/tritonserver:26.08-py3}
        EXTRAS: ${EXTRAS:-}
    shm_size: 2gb
    volumes:
      - type: bind
        source: ..
        target: /work

  serve:
    build:
      context: ../model_repository
      dockerfile: ../docker/serving.Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-nvcr.io/nvidia/tritonserver:26.08-py3}
    init: true # as process 1, a crashed Triton hangs and is never restarted
    restart: unless-stopped
    shm_size: 2gb
    ports:
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
      - 127.0.0.1:${GRPC_PORT:-8001}:8001
      - 127.0.0.1:${METRICS_PORT:-8002}:8002
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/health/ready')"]
      interval: 10s
      start_period: 120s
