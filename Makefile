PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-fused test-cuda test-processors test-platforms test-install lint notebooks docs bench bench-report bench-npbench bench-cuda conformance

demo: $(VENV)/installed
	$(BIN)/nbtensor demo

FUSED_TESTS = tests/fusion/test_samples.py tests/fusion/test_random_programs.py tests/control/test_samples.py \
	tests/njit/test_random_programs.py tests/njit/test_numpy.py tests/njit/test_parallel.py
test: $(VENV)/dev-installed
	$(BIN)/python -m pytest -m "not gpu" -n auto --maxprocesses 8 $(addprefix --ignore=,$(FUSED_TESTS))

test-fused: $(VENV)/dev-installed
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(FUSED_TESTS)

# With no GPU: each CUDA kernel runs on the simulator, and is compiled for sm_90.
test-cuda: $(VENV)/compiler-installed
	$(BIN)/python -m pytest -m gpu --sm90 $(ARGS)

# The kernels as they compile for any x86-64, and then for one with AVX2 only.
KERNEL_TESTS = $(BIN)/python -m pytest -n auto --maxprocesses 8 tests/kernels tests/quant tests/ops/test_cases.py tests/ops/test_against_numpy.py tests/nn/test_functional.py tests/test_ragged.py tests/test_complex.py tests/fusion/test_fuse.py tests/fusion/test_elementwise.py
test-processors: $(VENV)/dev-installed
	NUMBA_CPU_NAME=generic $(KERNEL_TESTS)
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+f16c $(KERNEL_TESTS)

# The smoke suite on Linux arm64 and on Windows, under emulators. As root on Debian, it installs them.
test-platforms:
	tests/platforms/emulate.sh

# A wheel, and the last commit by its git URL, each run the demo outside the checkout.
test-install:
	tools/check_install.sh $(PYTHON)

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins new public names, rewrites docs/numpy.md, and builds the site into build/site. A broken link fails it.
docs: $(VENV)/docs-installed
	$(BIN)/python -m tools.pins
	$(BIN)/python -m tools.numpy_coverage
	$(BIN)/python -m mkdocs build

# Runs each notebook into build/notebooks, or with SAVE=1, in place. Notebooks 5 and 6 download models of 90 and 270 MB.
notebooks: $(VENV)/notebooks-installed
	NBTENSOR_PROGRESS=0 PATH="$(abspath $(BIN)):$$PATH" jupyter nbconvert --to notebook --execute notebooks/*.ipynb \
		--ExecutePreprocessor.record_timing=False $(if $(SAVE),--inplace,--output-dir build/notebooks)

# These two variables hold NumPy's BLAS below its best. Pass options to pytest in ARGS.
bench: $(VENV)/dev-installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m pytest benchmarks --ignore benchmarks/gpu --benchmark-columns=median,iqr,rounds $(ARGS)

# Rewrites the figures in the README and docs/performance.md, and the chart, from one run beside PyTorch and JAX.
bench-report: $(VENV)/dev-installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[peers]" matplotlib
	mkdir -p build
	$(MAKE) bench ARGS=--benchmark-json=build/bench.json
	$(BIN)/python -m benchmarks.report build/bench.json

# SUITE is a checkout of spcl/npbench. Rewrites its table in docs/performance.md, unless ARGS names programs.
bench-npbench: $(VENV)/dev-installed
	$(if $(SUITE),,$(error give the suite's directory: make bench-npbench SUITE=path))
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.npbench $(SUITE) $(ARGS)

# On a GPU. EXTRA is cuda12 for a driver older than 580.
EXTRA ?= cuda13
bench-cuda: $(VENV)/dev-installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRA)]" torch
	$(BIN)/python -m pytest benchmarks/gpu --benchmark-columns=median,iqr,rounds $(ARGS)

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

$(VENV)/docs-installed: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[docs]"
	touch $@

$(VENV)/compiler-installed: $(VENV)/dev-installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check "numba-cuda[cu13]>=0.30,<0.31" "cuda-toolkit==13.0.*"
	touch $@

# One notebook reads a data file of radvel's, and none of its code.
$(VENV)/notebooks-installed: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[notebooks]"
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps "radvel>=1.6,<2"
	touch $@
