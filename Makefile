PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench conformance

demo: $(VENV)/installed
	$(BIN)/nbtensor demo

test: $(VENV)/dev-installed
	$(BIN)/python -m pytest -n auto --maxprocesses 8

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two variables hold NumPy's BLAS below its best. Pass options to pytest in ARGS.
bench: $(VENV)/dev-installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m pytest benchmarks --benchmark-columns=median,iqr,rounds $(ARGS)

# SUITE is a checkout of data-apis/array-api-tests, with its submodule. The second run forces the kernels.
CONFORM = cd $(SUITE) && PYTHONPATH=$(CURDIR) ARRAY_API_TESTS_MODULE=nbtensor $(CURDIR)/$(BIN)/python -m pytest \
	array_api_tests -n auto --disable-deadline --xfails-file $(CURDIR)/tests/array_api/expected_failures.txt $(ARGS)

conformance: $(VENV)/dev-installed
	$(if $(SUITE),,$(error give the suite's directory: make conformance SUITE=path))
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement $(SUITE)/requirements.txt
	$(CONFORM)
	$(CONFORM) -p tests.array_api.force_kernels

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/dev-installed: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@
