PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# A machine with a GPU gets the torch that has run on one.
CONSTRAINTS ?= constraints$(shell nvidia-smi -L >/dev/null 2>&1 && echo -gpu).txt
INSTALL := $(BIN)/python -m pip install --constraint $(CONSTRAINTS)
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
MYPY_TARGET ?= -p reelq

.PHONY: setup demo test test-slow programs lint types chaos pins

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
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps --upgrade --target $(VENV)/guardrail cosmos-guardrail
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

# Rewrites constraints.txt from what is installed, and copies those pins to the end of
# constraints-gpu.txt. torch pins its own CUDA libraries.
pins:
	{ echo "# The tested versions. Written by \`make pins\`."; \
	  PYTHONPATH=$(VENV)/guardrail $(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' | \
	  grep -Ev '^(nvidia-|cuda-|triton=)'; } > constraints.txt
	sed -i '/^# The rest/q' constraints-gpu.txt
	grep -Ev '^(#|torch=)' constraints.txt >> constraints-gpu.txt

# These tools name a package after its folder, so they run beside a link called reelq.
as_package = scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
	ln -s $(CURDIR) "$$scratch/reelq" && cd "$$scratch" && $(1)
