# From the repository's root: docker build -f docker/rocm.Dockerfile -t olmo-resume:rocm .
# No flash-attn: its Triton build for ROCm ignores the request for a repeatable backward pass.
ARG BASE=rocm/pytorch:rocm10.0_ubuntu24.04_py3.12_pytorch_release_2.13.0
FROM ${BASE}

ENV PIP_BREAK_SYSTEM_PACKAGES=1 PYTHONUNBUFFERED=1
WORKDIR /opt/olmo-resume

# With pytest, which scripts/gpu_check.sh needs.
COPY . .
RUN bash docker/install.sh ".[float8]" pytest \
    && olmo-resume plan configs/olmo2-7b.yaml

CMD ["olmo-resume", "--help"]
