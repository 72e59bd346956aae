# Not 3.15 yet: ONNX Runtime, which the tests need, has no build for it.
PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin
# One process per core, each on one thread.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal --durations 10

.PHONY: demo test test-slow test-all lint docs

demo: .venv/installed
	$(BIN)/rgbwfuse demo --out demo-output --force

test: .venv/installed-test
	$(PYTEST) -m "not slow"

test-slow: .venv/installed-test
	$(PYTEST) -m slow

test-all: .venv/installed-test
	$(PYTEST)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-test
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . site

# Checked before .venv is made, so that a second try with another Python starts afresh.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { \
	  echo "rgbwfuse needs Python 3.14 or later, and $(PYTHON) is not. Name one: make $(MAKECMDGOALS) PYTHON=python3.14" >&2; \
	  exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/installed
