PYTHON ?= python3
VENV := .venv
READY := $(VENV)/.ready
SOURCES := pyproject.toml constraints.txt setup.py $(wildcard ext/*.cpp ext/*.h)
# Most tests wait on other processes, so more of them than cores can run at once.
JOBS ?= 3
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: install demo test test-slow lint wheel-check fuzz gpu-check

install: $(READY)

$(READY): $(SOURCES)
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	sh scripts/install-etcd.sh $(VENV)/bin || echo "warning: going on without etcd"
	touch $@

demo: $(READY)
	$(VENV)/bin/elastic-gpt demo $(if $(TEXT),--text "$(TEXT)")

test: $(READY)
	$(VENV)/bin/pytest -n $(JOBS) --dist worksteal -m "not slow"

test-slow: $(READY)
	$(VENV)/bin/pytest -m slow

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/shellcheck .ci/run $$(find deploy scripts -name '*.sh' -o -name '*.sbatch')

wheel-check: $(READY)
	sh scripts/check-wheel.sh $(VENV)/bin/python

fuzz:
	$(MAKE) -C ext fuzz

# Installs nothing: $(PYTHON) must have torch with CUDA and this package with its dev extra.
gpu-check:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	$(PYTHON) -m pytest -m cuda
	$(PYTHON) -m benchmarks.scaling --seconds 3 --timeout 180
	$(PYTHON) -m benchmarks.throughput --only base profile --seconds 3 --rounds 1
	$(PYTHON) -m benchmarks.snapshot
