PYTHON ?= python3
VENV := .venv
READY := $(VENV)/.ready
SOURCES := pyproject.toml constraints.txt setup.py $(wildcard ext/*.cpp ext/*.h)
# Most tests wait on other processes, so more of them than cores can run at once.
JOBS ?= 3
# For gpu-wheels and gpu-check.
WHEELS := wheels
IMAGE_PYTHON := 3.12
IMAGE_MACHINE := x86_64
DEVICE := cuda
REPORT := results/gpu-check.md
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: install demo test test-slow lint wheel-check lower-bounds newest-torch fuzz gpu-wheels gpu-check

install: $(READY)

$(READY): $(SOURCES)
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	sh scripts/install-etcd.sh $(VENV)/bin || echo "warning: going on without etcd"
	touch $@

demo: $(READY)
	$(VENV)/bin/elastic-gpt demo $(if $(TEXT),--text "$(TEXT)")

test: $(READY)
	$(VENV)/bin/python -m compileall -q elastic_gpt
	$(VENV)/bin/pytest -n $(JOBS) --dist worksteal -m "not slow"

test-slow: $(READY)
	$(VENV)/bin/python -m compileall -q elastic_gpt
	$(VENV)/bin/pytest -n $(JOBS) --maxschedchunk 1 -m slow

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/shellcheck .ci/run $$(find deploy scripts -name '*.sh' -o -name '*.sbatch')

wheel-check: $(READY)
	sh scripts/check-wheel.sh $(VENV)/bin/python

# KEEP_TORCH=1 takes the torch of $(PYTHON), which must be no venv, in place of the lowest.
lower-bounds:
	$(PYTHON) -m scripts.lower_bounds $(if $(KEEP_TORCH),--keep-torch)

# With the newest torch there is, even beyond pyproject.toml's bound. TESTS= replaces pytest's words.
newest-torch:
	$(PYTHON) -m scripts.newest_torch $(TESTS)

fuzz:
	$(MAKE) -C ext fuzz

# On a machine with a network: what gpu-check needs beyond a PyTorch image.
gpu-wheels:
	$(PYTHON) -m scripts.gpu_check.wheels "$(WHEELS)" \
		--python-version $(IMAGE_PYTHON) --machine $(IMAGE_MACHINE)

# $(PYTHON) must have torch and numpy, and is left as it is. DEVICE=cpu rehearses.
gpu-check:
	$(PYTHON) -m scripts.gpu_check --device $(DEVICE) --wheels "$(WHEELS)" --report "$(REPORT)"
