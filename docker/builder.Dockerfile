# NVIDIA's image plus build-repo, which then checks on the image's own Triton (--server local).
#   docker build -f docker/builder.Dockerfile -t build-repo .
#   docker run --rm --gpus all --shm-size 2g -v "$PWD:/work" build-repo --model m.py
ARG BASE_IMAGE=nvcr.io/nvidia/tritonserver:26.08-py3
FROM ${BASE_IMAGE}

# Extras of the package, as in "[examples]" or "[examples,s3]".
ARG EXTRAS=""
COPY pyproject.toml README.md /tmp/build-repo/
COPY repo_builder /tmp/build-repo/repo_builder
COPY templates /tmp/build-repo/templates
# Into the image's own Python, which is also the Python backend's, so that it has torch too.
RUN PIP_BREAK_SYSTEM_PACKAGES=1 PIP_CONSTRAINT= python3 -m pip install --no-cache-dir "/tmp/build-repo${EXTRAS}" \
    && rm -r /tmp/build-repo

WORKDIR /work
COPY docker/entrypoint.sh /opt/build-repo-entrypoint.sh
ENTRYPOINT ["/bin/sh", "/opt/build-repo-entrypoint.sh"]
CMD ["--help"]
