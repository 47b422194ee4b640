# From the root of the checkout: docker build -f helm/Dockerfile -t shardline:0.1.0 .
# The CUDA libraries come with the extra, and the driver from the node. EXTRA= leaves them out.
# By default it takes TensorRT, which lists every GPU, or TensorRT-RTX where that does not install.
FROM python:3.12-slim-bookworm
ARG EXTRA=auto

# KubeRay's own probes may call wget. NCCL loads the verbs libraries for RDMA.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 wget \
    && rm -rf /var/lib/apt/lists/*

RUN --mount=target=/source \
    take() { pip install --no-cache-dir --constraint /source/constraints.txt "/source${1:+[$1]}"; }; \
    if [ "$EXTRA" != auto ]; then take "$EXTRA"; \
    elif take cu13-tensorrt; then echo "Chose cu13-tensorrt, which has not been run on a GPU. EXTRA=cu13 has."; \
    else take cu13 && echo "Chose cu13, which has been run on an H100, though TensorRT-RTX does not list that GPU."; fi

RUN useradd --create-home --uid 1000 shardline
USER 1000
# Pods with RDMA run as root, and need the same home.
ENV HOME=/home/shardline
WORKDIR /home/shardline
# Without this file Ray asks cloud metadata addresses where it is running.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV RAY_SERVE_HAPROXY_BINARY_PATH=/usr/local/bin/shardline-haproxy

CMD ["shardline", "--help"]
