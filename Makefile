PYTHON ?= python3
BIN := .venv/bin
OLDEST ?= .venv-oldest
TESTS ?= -n 2
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-oldest lint docs benchmark

demo: .venv/installed
	$(BIN)/steadyrl train CartPole-v1 stop.return_mean=475 --out runs/demo-$$(date +%Y%m%d-%H%M%S)

test: .venv/installed-dev
	$(BIN)/pytest $(TESTS)

# The tests, with every dependency at its lower bound. PYTHON should be the oldest that is supported.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python .ci/check_oldest.py
	$(OLDEST)/bin/pytest $(TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict --quiet

# Measures every row and peer, and writes the table in docs/performance.md. To print some: make benchmark WORK="ppo sac"
benchmark: .venv/installed-dev
	$(BIN)/python benchmarks/run.py $(or $(WORK),--write)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct -r pyproject.toml --extra test
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --no-deps --editable .
	touch $@
