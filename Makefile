PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: tools install demo test test-all lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[data,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/raybench sweep gelu clip weight_ema

test: $(INSTALLED)
	$(BIN)/pytest -m 'not slow' --numprocesses 2 --dist loadfile

test-all: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# About 25 minutes, on a machine with nothing else to do.
.PHONY: bench
bench: $(INSTALLED)
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[bench]'
	mkdir -p build
	$(BIN)/python benchmarks/training.py --kernel native batched --json build/training.json
	$(BIN)/python benchmarks/peers.py --json build/peers.json
	$(BIN)/python benchmarks/peers_chart.py build/training.json build/peers.json build/speed.svg

# SeaweedFS, the S3 server of the tests. Those that need it skip without it.
tools: $(INSTALLED)
	@if command -v weed >/dev/null || test -x .venv/tools/bin/weed; then :; \
	elif command -v micromamba >/dev/null; then micromamba create --yes --quiet --prefix $(CURDIR)/.venv/tools --channel conda-forge seaweedfs; \
	else echo "Install micromamba and run this again, or put SeaweedFS's weed on PATH."; fi

# Sets up a cluster of network namespaces, runs every cluster test on it, and tears it down. Needs root.
.PHONY: testbed
testbed: tools
	$(BIN)/pytest -rPs --durations 0 tests/execution/test_cluster*.py
