PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 3 --dist worksteal
PIN_ALIKE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-annotate \
	--custom-compile-command "make pins" --constraint requirements/dev.txt
OLDEST_POSTGRES := 14
OTHER_POSTGRES := 15 16 17

.PHONY: demo test test-full chaos soak fuzz lint bench wheels install schemas pins clean

demo: install
	$(BIN)/walferry demo

test: install
	$(PYTEST) -m "not long"

test-full: lint test
	$(PYTEST) tests/slow
	$(PYTEST) -m long
	$(PYTEST) tests/system --postgres $(OLDEST_POSTGRES) -m "not any_postgres"
	for version in $(OTHER_POSTGRES); do $(PYTEST) tests/system --postgres $$version -m "not any_postgres and not long" || exit; done

chaos: install
	$(BIN)/python -m tests.chaos $(ARGS)

soak: install
	$(BIN)/python -m tests.soak $(ARGS)

fuzz: install
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

# Those for Linux are built in containers.
wheels: install
	$(BIN)/uv tool run --from "cibuildwheel~=3.2" cibuildwheel --output-dir dist $(ARGS)

# Tests start the command hundreds of times, also where Python may not cache its bytecode.
install: .venv/.built
	@$(BIN)/python -m compileall -q connector

.venv/.dependencies: requirements/dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Walferry needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements/dev.txt
	touch $@

.venv/.built: .venv/.dependencies pyproject.toml setup.py $(wildcard connector/_native/*.pyx connector/_native/*.pxi)
	rm -f connector/_native/*.so
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@$(BIN)/python -c 'import connector._native.transcoder' || { echo "The transcoder did not compile: install a C compiler and Python's headers."; exit 1; }
	touch $@

schemas: install
	$(BIN)/python -m tests.support.published_schemas

pins:
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --all-extras --generate-hashes \
		--custom-compile-command "make pins" pyproject.toml -o requirements/dev.txt
	$(PIN_ALIKE) pyproject.toml --extra aws --extra azure --extra gcp -o requirements/run.txt
	$(PIN_ALIKE) requirements/build.in -o requirements/build.txt

clean:
	rm -rf .venv build dist *.egg-info connector/_native/*.so
