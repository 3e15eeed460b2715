PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# A machine with a GPU gets the torch that has run on one.
CONSTRAINTS ?= constraints$(shell nvidia-smi -L >/dev/null 2>&1 && echo -gpu).txt
INSTALL := $(BIN)/python -m pip install --constraint $(CONSTRAINTS)
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
# The two CUDA packages are left out, so that a torch that was built for CUDA 12 installs too.
LOCK = $(BIN)/uv pip compile pyproject.toml --quiet --no-annotate \
	--python-version 3.11 --python-platform x86_64-manylinux_2_28 \
	--no-emit-package cuda-bindings --no-emit-package cuda-toolkit \
	--custom-compile-command "make lock" $(LOCK_ARGS)
NOT_FOR_THE_API := accelerate diffusers fa3-fwd huggingface-hub matplotlib \
	opencv-python-headless pyarrow python-calamine safetensors torch transformers
MYPY_TARGET ?= -p reelq

.PHONY: setup demo test test-slow programs lint types chaos docs lock

setup: $(VENV)/.dev

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "reelq needs Python 3.11 or newer; name one with PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

# The tests run NVIDIA's guardrail code on stand-ins for its models, so without their libraries.
# It lies apart, since diffusers imports it wherever it can be found.
$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) 'pip>=25.1'  # An older pip knows no dependency groups.
	$(INSTALL) --editable . --group dev
	$(BIN)/python -m pip install --constraint constraints-gpu.txt --no-deps --upgrade \
		--target $(VENV)/guardrail cosmos-guardrail
	@touch $@ $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/reelq generate "a red ball moves left" --model demo --output demo.mp4
	@echo
	@echo "Your clip is $(CURDIR)/demo.mp4. It went through the API, the queue and a worker."
	@echo "The model demo is a miniature Cosmos 3 that knows only coloured balls and squares."
	@echo "For NVIDIA's Cosmos3-Nano you need a GPU with 48 GB or more; README.md has the steps."

test: lint types programs
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-slow: programs
	$(PYTEST) -m slow $(PYTEST_ARGS)

programs: setup
	$(BIN)/python tests/support/programs.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(call as_package,$(BIN)/lint-imports --no-cache --no-logo $(CURDIR)/pyproject.toml)

types: setup
	$(call as_package,$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml \
		--cache-dir $(CURDIR)/.mypy_cache $(MYPY_TARGET))

chaos: setup
	REELQ_CHAOS_JOBS=$${REELQ_CHAOS_JOBS:-500} $(BIN)/pytest -s -o faulthandler_timeout=0 \
		tests/service/test_chaos.py

docs: setup
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site
	@echo "The manual is $(CURDIR)/build/site/docs/index.html"

# Keeps every pinned version that pyproject.toml still allows. LOCK_ARGS=--upgrade takes the newest.
lock: setup
	$(LOCK) --output-file constraints.txt --group dev
	$(LOCK) --output-file constraints-gpu.txt --group dev --group gpu --extra guardrails
	printf '%s\n' $(NOT_FOR_THE_API) | \
		$(LOCK) --output-file requirements-api.txt --constraints constraints.txt --excludes -

# These tools name a package after its folder, so they run beside a link called reelq.
as_package = scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
	ln -s $(CURDIR) "$$scratch/reelq" && cd "$$scratch" && $(1)
