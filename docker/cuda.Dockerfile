# From the repository's root: docker build -f docker/cuda.Dockerfile -t olmo-resume:cuda .
# The devel image has the compiler that flash-attn needs.
ARG BASE=pytorch/pytorch:2.13.0-cuda13.2-cudnn9-devel
FROM ${BASE}

ENV PIP_BREAK_SYSTEM_PACKAGES=1 PYTHONUNBUFFERED=1
WORKDIR /opt/olmo-resume

# First, so that a change to the trainer does not compile it again. A prebuilt wheel would be
# for another torch. 80 is the A100 and 90 the H100; each job takes several GB of memory.
ARG FLASH_ATTN_VERSION=2.8.3.post2
ARG FLASH_ATTN_CUDA_ARCHS="80;90"
ARG MAX_JOBS=4
COPY docker/install.sh docker/install.sh
RUN bash docker/install.sh ninja packaging psutil setuptools wheel \
    && FLASH_ATTENTION_FORCE_BUILD=TRUE bash docker/install.sh --no-build-isolation "flash-attn==${FLASH_ATTN_VERSION}"

# flash-attn 3, for the H100. No release of it is repeatable and can be compiled. Empty: none.
ARG FLASH_ATTN_3_COMMIT=0251105a2fb19d2957484b7f023cd8c115286ced
ARG FLASH_ATTN_3_REPOSITORY=https://github.com/Dao-AILab/flash-attention.git
COPY docker/flash_attn_3.sh docker/flash_attn_3.sh
RUN bash docker/flash_attn_3.sh "${FLASH_ATTN_3_REPOSITORY}" "${FLASH_ATTN_3_COMMIT}"

# With pytest, which scripts/gpu_check.sh needs.
COPY . .
RUN bash docker/install.sh ".[float8]" pytest \
    && olmo-resume plan configs/olmo2-7b.yaml

CMD ["olmo-resume", "--help"]
