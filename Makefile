# Each target sets up what it needs, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
CUDA_TORCH ?= torch==2.11.0
TRITON ?= triton==3.6.0
BIN := .venv/bin

.PHONY: check-cuda-code demo test test-cluster test-oldest test-slow lint install

demo: install
	$(BIN)/python scripts/demo.py

# Or each rank that compiles would spend ten seconds on learning that g++ and PyPI's torch know AVX.
test test-slow: export TORCHINDUCTOR_VEC_ISA_OK := 1

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not cluster and not slow"

test-cluster: install
	$(BIN)/python -m pytest -m cluster tests/cluster

test-slow: install
	$(BIN)/python -m pytest -n 2 -m "slow and not cluster"

# Exact resume, the sums, experts and snapshots: on the oldest torch, conda's Python, and no optional
# package but torchao.
test-oldest:
	scripts/oldest_env.sh .venv-oldest
	.venv-oldest/bin/python -m pytest -n 2 --dist loadfile tests/test_tuned_path.py \
		tests/trainer/test_exact_resume.py tests/distributed tests/*/test_float8.py \
		tests/experts/test_layouts.py tests/launch/test_snapshots.py

# Inductor's CUDA code for the shipped configs. It needs no GPU, but downloads several GB.
check-cuda-code:
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet "$(CUDA_TORCH)" "torchao>=0.16,<0.19" numpy \
		"omegaconf>=2.4,<2.5" pyyaml msgspec xxhash rich
	.venv-cuda/bin/python -m benchmarks.cuda_code

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed

# torch and Triton go first, so that no other package chooses their versions.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" "$(TRITON)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
