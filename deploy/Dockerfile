# From the repository's root:
#   docker build -f deploy/Dockerfile -t despina --build-arg BACKENDS="onnxruntime python" --build-arg DEVICE=cpu .
ARG DEVICE=cpu
ARG BACKENDS="function onnxruntime python"
ARG CPU_BASE=ubuntu:24.04
ARG CUDA_BASE=nvidia/cuda:13.0.1-cudnn-runtime-ubuntu24.04

FROM ${CPU_BASE} AS base-cpu
FROM ${CUDA_BASE} AS base-cuda

FROM base-${DEVICE} AS base
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates libgomp1 python3 python3-venv tini \
 && rm -rf /var/lib/apt/lists/*

FROM base AS build
ARG DEVICE
ARG BACKENDS
ARG EXTENSIONS="openai predict tools"
ARG EXTRAS="cloud,otel,redis"
ARG REQUIREMENTS=""
# For example, to choose PyTorch's CPU build.
ARG PIP_EXTRA_INDEX_URL
COPY . /src
RUN sh /src/deploy/install.sh /opt/despina

FROM base
ARG DEVICE
ARG BACKENDS
# torch.compile and vLLM build kernels as they run. NVIDIA's image sets CUDA_VERSION, such as 13.0.1.
RUN packages=; cuda=$(echo "${CUDA_VERSION:-}" | cut -d. -f1,2 | tr . -); \
    case "$DEVICE $BACKENDS" in cuda* | *pytorch*) packages="g++ gcc libc6-dev python3-dev" ;; esac; \
    case "$BACKENDS" in *vllm*) packages="$packages cuda-cuobjdump-$cuda cuda-nvcc-$cuda libcurand-dev-$cuda" ;; esac; \
    [ -z "$packages" ] || { \
      apt-get update \
      && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $packages \
      && rm -rf /var/lib/apt/lists/*; }
COPY --from=build /opt/despina /opt/despina
# Some manifests name the command by its path in Triton's image.
COPY --from=build /opt/despina/bin/tritonserver /opt/tritonserver/bin/tritonserver
ENV PATH=/opt/despina/bin:$PATH \
    DESPINA_HOST=0.0.0.0 \
    HOME=/tmp \
    USER=despina
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true \
      com.amazonaws.sagemaker.capabilities.multi-models=true
# A number, so that Kubernetes can see that it is not root.
ARG RUN_AS=10001:10001
USER ${RUN_AS}
WORKDIR /tmp
EXPOSE 8000 8001 8002 8080
# tini reaps what models leave behind.
ENTRYPOINT ["tini", "--", "/opt/despina/bin/entrypoint"]
