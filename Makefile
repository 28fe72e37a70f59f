PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
# The torch to install first, for example TORCH=torch==2.13.0 to pin a CPU build.
TORCH ?= torch

.PHONY: demo test lint bench bench-tradeoff

demo: $(VENV)/.base
	$(VENV)/bin/python -m examples.demo

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(BENCH_VENV)/.bench
	$(BENCH_VENV)/bin/python -m benchmarks.speed

bench-tradeoff: $(BENCH_VENV)/.bench
	$(BENCH_VENV)/bin/python -m benchmarks.tradeoff

%/.base: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install -q "$(TORCH)"
	$*/bin/python -m pip install -q -e .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(VENV)/bin/python -m pip install -q -e ".[test,lint]"
	touch $@

# The peers pin old libraries, so they get their own environment. error-parity's cvxpy cannot
# solve quadratic programmes beside a current SciPy, and error-parity runs on the newer one.
$(BENCH_VENV)/.bench: $(BENCH_VENV)/.base
	$(BENCH_VENV)/bin/python -m pip install -q -e ".[bench]"
	$(BENCH_VENV)/bin/python -m pip install -q --no-deps "cvxpy>=1.6,<1.7"
	touch $@

.PRECIOUS: %/.base
