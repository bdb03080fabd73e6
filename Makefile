PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: bytecode tools install demo test test-all lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[data,dev]'
	touch $@

# An editable install has no bytecode, so under PYTHONDONTWRITEBYTECODE each process would compile the package.
bytecode: $(INSTALLED)
	$(BIN)/python -m compileall -q raybench

demo: bytecode
	$(BIN)/raybench sweep gelu clip weight_ema

test: bytecode
	$(BIN)/pytest -m 'not slow' --numprocesses 2 --dist loadfile

test-all: bytecode
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The oldest and the newest dependencies that pyproject.toml allows, each in an environment of about 7 GB.
ENVS ?= build/versions
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
RAY_TESTS := \
	test_tuning_runs_as_trials_and_the_rest_on_the_pool_with_the_same_numbers \
	test_a_crash_is_a_failure_and_the_slot_goes_on \
	test_cancel_stops_queued_and_running_jobs_and_no_others \
	test_ray_listens_on_loopback_alone
VERSION_TESTS ?= tests/golden tests/test_versions.py tests/lanes tests/execution/test_patching.py \
	$(RAY_TESTS:%=tests/execution/test_ray_executor.py::%) \
	'tests/execution/test_sealed.py::test_a_sweep_attempts_no_connection_beyond_loopback_and_leaves_nothing[1]'
# A command to run the tests under, such as `nice`.
TEST_WRAPPER ?=
UV := $(ENVS)/uv/bin/uv

.PHONY: test-versions test-oldest test-newest env-oldest env-newest
test-versions: test-oldest test-newest

test-oldest test-newest: test-%: env-%
	$(TEST_WRAPPER) $(ENVS)/$*/bin/python -m pytest -rfs $(VERSION_TESTS)

env-oldest: WITH_PYTHON = $(OLDEST_PYTHON)
env-oldest: RESOLUTION = lowest-direct
env-newest: WITH_PYTHON = $(NEWEST_PYTHON)
env-newest: RESOLUTION = highest
env-oldest env-newest: env-%: $(UV)
	test -x $(ENVS)/$*/bin/python || $(UV) venv --quiet --python $(WITH_PYTHON) $(ENVS)/$*
	$(UV) pip install --quiet --python $(ENVS)/$* --upgrade --resolution $(RESOLUTION) --editable '.[data]'
	$(UV) pip install --quiet --python $(ENVS)/$* duckdb hypothesis psutil pytest 'ray[default]'
	@$(ENVS)/$*/bin/python --version
	@$(UV) pip freeze --quiet --python $(ENVS)/$* | grep -E '^(torch|ray|numpy|scipy|pyarrow|polars|pydantic)=='

# Unlike pip, uv can resolve to the lower bounds.
$(UV):
	$(PYTHON) -m venv $(ENVS)/uv
	$(ENVS)/uv/bin/pip install --quiet --disable-pip-version-check uv

# About an hour, on a machine with nothing else to do.
.PHONY: bench
bench: $(INSTALLED)
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[bench]'
	mkdir -p build
	$(BIN)/python benchmarks/training.py --kernel native batched --json build/training.json
	$(BIN)/python benchmarks/peers.py --json build/peers.json

# SeaweedFS, the S3 server of the tests. Those that need it skip without it.
tools: $(INSTALLED)
	@if command -v weed >/dev/null || test -x .venv/tools/bin/weed; then :; \
	elif command -v micromamba >/dev/null; then micromamba create --yes --quiet --prefix $(CURDIR)/.venv/tools --channel conda-forge seaweedfs; \
	else echo "Install micromamba and run this again, or put SeaweedFS's weed on PATH."; fi

# Sets up a cluster of network namespaces, runs every cluster test on it, and tears it down. Needs root.
.PHONY: testbed
testbed: tools
	$(BIN)/pytest -rPs --durations 0 tests/execution/test_cluster*.py
