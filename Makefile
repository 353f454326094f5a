PYTHON ?= python3
BIN := .venv/bin
OLDEST ?= .venv-oldest
TESTS ?= -n 2
BUNDLE ?= dist/gpu-bundle
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-oldest lint docs benchmark gpu-bundle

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

# steadyrl and all that it needs but torch, as wheels for Python 3.12 on x86-64 Linux. See docs/gpu.md.
gpu-bundle:
	mkdir -p $(BUNDLE) && rm -f $(BUNDLE)/*.whl
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(BUNDLE) .
	$(PYTHON) -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
		| grep -v '^torch' | $(PYTHON) -m pip download --quiet --requirement /dev/stdin --dest $(BUNDLE) \
		--only-binary :all: --python-version 3.12 $(foreach it,_2_28 _2_27 _2_17 2014,--platform manylinux$(it)_x86_64)
	@size=$$(cat $(BUNDLE)/*.whl | wc -c); echo "$(BUNDLE): $$((size / 1000000)) MB"; test $$size -lt 60000000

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
