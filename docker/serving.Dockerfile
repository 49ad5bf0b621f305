# NVIDIA's image with a promoted repository baked in, and the packages that its Python-backend models need.
# The repository is the build context:
#   docker build -f docker/serving.Dockerfile -t my-models model_repository
# Use the image that checked the models: a TensorRT plan loads on no other version.
ARG BASE_IMAGE=nvcr.io/nvidia/tritonserver:26.08-py3

# A stage of its own, so that new weights do not install the packages again.
FROM ${BASE_IMAGE} AS requirements
COPY . /models
RUN for file in /models/*/*/requirements.txt; do test ! -f "$file" || { cat "$file"; echo; }; done >/tmp/requirements.txt

FROM ${BASE_IMAGE}
COPY --from=requirements /tmp/requirements.txt /opt/model-requirements.txt
RUN test ! -s /opt/model-requirements.txt \
    || PIP_BREAK_SYSTEM_PACKAGES=1 PIP_CONSTRAINT= python3 -m pip install --no-cache-dir -r /opt/model-requirements.txt
COPY . /models

EXPOSE 8000 8001 8002
CMD ["tritonserver", "--model-repository=/models"]
