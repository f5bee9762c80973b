# docker build -t enginesmith:gpu .                                      standard TensorRT
# docker build -t enginesmith:gpu --build-arg EDITION=tensorrt-cu12 .    the same, for drivers 535 to 579
# docker build -t enginesmith:gpu --build-arg EDITION=rtx .              TensorRT for RTX; also rtx-cu12
# docker build -t enginesmith:cpu --target cpu .                         ONNX Runtime alone

# The locks in docker/requirements are for this Python and Debian.
FROM python:3.12-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

FROM base AS dependencies
COPY docker/requirements/common.txt /src/
RUN python -m venv /opt/enginesmith \
 && /opt/enginesmith/bin/pip install --require-hashes -r /src/common.txt

# Standard TensorRT's libraries are a stub that downloads them from NVIDIA as it installs.
# For CUDA 13, the lock also holds onnxruntime-gpu, which overwrites the files of onnxruntime.
FROM dependencies AS gpu-dependencies
ARG EDITION=tensorrt
COPY docker/requirements/${EDITION}.txt /src/
RUN /opt/enginesmith/bin/pip install --require-hashes -r /src/${EDITION}.txt

# In a layer of its own, so that a change of code leaves the dependencies' layer as it is.
FROM dependencies AS application
COPY pyproject.toml README.md /src/
COPY app /src/app
COPY migrations /src/migrations
RUN /opt/enginesmith/bin/pip install --no-deps --no-warn-script-location --root /staged /src

FROM base AS runtime
# tini reaps the children of a killed build, and passes SIGTERM on.
RUN apt-get update \
 && apt-get install -y --no-install-recommends tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --no-create-home --home-dir /data enginesmith \
 && install -d -o 10001 -g 10001 /data
COPY docker/healthcheck.py /opt/
ENV PATH=/opt/enginesmith/bin:$PATH \
    ENGINESMITH_HOST=0.0.0.0 \
    ENGINESMITH_DATA_DIR=/data \
    ENGINESMITH_LOG_FORMAT=json
USER 10001:10001
WORKDIR /data
VOLUME /data
# 8001 is for ENGINESMITH_GRPC_PORT.
EXPOSE 8000 8001
HEALTHCHECK --interval=15s --timeout=5s --start-period=5m CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["tini", "--", "enginesmith"]
CMD ["serve"]

FROM runtime AS cpu
COPY --from=dependencies /opt/enginesmith /opt/enginesmith
COPY --from=application /staged /

FROM runtime AS gpu
COPY --from=gpu-dependencies /opt/enginesmith /opt/enginesmith
COPY --from=application /staged /
# With no GPU, an upload must not quietly be served by the CPU.
ENV ENGINESMITH_DEFAULT_BACKEND=tensorrt \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver there, and leaves the search paths to the image.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
