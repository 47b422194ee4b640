# make serve [MODEL=id-folder-or-topology] [ARGS="--port 8001"] [EXTRA=cu13|cu12|cu13-tensorrt|cu12-tensorrt|cpu]
# make wheel
# make test [ARGS="-k topology"]

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python3.14 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)

# CUDA 13 needs driver 580. An older driver gets CUDA 12, and the server says so if it is too old for that as well.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -oE '^[0-9]+' | head -1)
EXTRA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cu13 || echo cu12),cpu)
# TensorRT-RTX lists no data-centre GPU such as the A100, H100 or B200. For those, TensorRT is tried first.
CAPABILITY := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9.]+$$' | head -1)
TRIES_TENSORRT := $(if $(filter file,$(origin EXTRA)),$(filter-out 7.5 8.6 8.9 12.%,$(CAPABILITY)))

ABOUT_cpu = no GPU libraries
ABOUT_cu13 = CUDA 13 with TensorRT-RTX, the combination that has been run on a GPU
ABOUT_cu12 = CUDA 12 with TensorRT-RTX, which has not been run on a GPU
ABOUT_cu13-tensorrt = CUDA 13 with TensorRT, which has not been run on a GPU
ABOUT_cu12-tensorrt = CUDA 12 with TensorRT, which has not been run on a GPU
ifndef ABOUT_$(EXTRA)
$(error EXTRA=$(EXTRA) is not known. Use cu13, cu12, cu13-tensorrt, cu12-tensorrt or cpu)
endif

# The tests install cu13. The other GPU extras would overwrite or displace its modules, so each has its own environment.
SERVE_ENV := .venv$(if $(filter-out cpu cu13,$(EXTRA)),/$(EXTRA))
INSTALL_INPUTS := pyproject.toml constraints.txt

# The tests compile every kernel under CUDA 12 as well, from this folder.
CUDA12 := cuda-bindings==12.9.11 nvidia-cuda-cccl-cu12==12.9.27 nvidia-cuda-nvcc-cu12==12.9.86 \
	nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cuda-runtime-cu12==12.9.79

# Servers and tests start many processes, each of which would compile the source if Python wrote no bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint wheel
.PRECIOUS: %/bin/pip

ifdef TRIES_TENSORRT
serve: .venv/chosen-$(EXTRA)
	@exec $(MAKE) --no-print-directory serve EXTRA=$$(cat $<)

.venv/chosen-$(EXTRA): $(INSTALL_INPUTS)
	@mkdir -p .venv
	@if $(MAKE) --no-print-directory .venv/$(EXTRA)-tensorrt/installed-$(EXTRA)-tensorrt EXTRA=$(EXTRA)-tensorrt; \
	then echo $(EXTRA)-tensorrt > $@; echo "TensorRT lists this GPU. To use TensorRT-RTX instead, add EXTRA=$(EXTRA)."; \
	else echo $(EXTRA) > $@; echo "TensorRT did not install, so TensorRT-RTX is used, which does not list this GPU."; fi
else
serve: $(SERVE_ENV)/installed-$(EXTRA)
	@echo "$(if $(DRIVER),NVIDIA driver $(DRIVER),No NVIDIA driver) found. Using EXTRA=$(EXTRA): $(ABOUT_$(EXTRA))."
	@exec $(SERVE_ENV)/bin/shardline serve "$(MODEL)" $(ARGS)
endif

# The tests run in two processes, since much of their time goes on waiting for servers.
test: .venv/installed-test .venv/installed-cuda12
	OMP_NUM_THREADS=1 .venv/bin/pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: .venv/installed-test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

wheel: | .venv/bin/pip
	rm -f dist/shardline-*.whl
	.venv/bin/pip wheel --quiet --no-deps --wheel-dir dist .

%/bin/pip:
	$(or $(PYTHON),$(error Python 3.11 or newer was not found. Install it, or name it with PYTHON=)) -m venv $*

$(SERVE_ENV)/installed-$(EXTRA): $(INSTALL_INPUTS) | $(SERVE_ENV)/bin/pip
	@echo "Installing Shardline in $(SERVE_ENV), with $(ABOUT_$(EXTRA))."
	$(SERVE_ENV)/bin/pip install --quiet --constraint constraints.txt --editable ".$(if $(filter-out cpu,$(EXTRA)),[$(EXTRA)])"
	@touch $@

# Most of what the tests install is never imported, so Python compiles each module on its first use. Test hosts run Ray
# from this environment and cannot write to it, so Ray is compiled now.
.venv/installed-test: $(INSTALL_INPUTS) | .venv/bin/pip
	.venv/bin/pip install --quiet --no-compile --constraint constraints.txt --editable ".[test]"
	@.venv/bin/python -m compileall -q .venv/lib/*/site-packages/ray
	@touch $@

.venv/installed-cuda12: Makefile | .venv/bin/pip
	.venv/bin/pip install --quiet --upgrade --no-deps --target .venv/cuda12 $(CUDA12)
	@touch $@
