# Ray, and the proxsuite that Avalanche brings, have no builds for a later Python.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-all lint docs

demo: .venv/installed
	$(BIN)/avalanche-robust run

test: .venv/installed-for-tests
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

test-all: .venv/installed-for-tests
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-for-tests
	$(BIN)/mkdocs build --strict

# torchattacks pins a release of requests that wandb, which Avalanche needs, has outgrown.
.venv/installed-for-tests: EXTRAS := [test]
.venv/installed .venv/installed-for-tests: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.$(EXTRAS)'
	$(BIN)/pip install --quiet --no-deps torchattacks==3.5.1
	touch .venv/installed $@
