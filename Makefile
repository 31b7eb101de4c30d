PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard proto/perdure/v1/*.proto)
PROTOC = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto
generate = $(PROTOC) --python_out=$(1) --mypy_out=quiet:$(1) $(PROTOS) && \
	$(PROTOC) --grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1) $$(grep -l '^service ' $(PROTOS) || echo $(PROTOS)) && \
	$(BIN)/python proto/unpin.py $(1)

# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-all test-live chaos simulate fuzz bench check format proto freeze lock

setup: .venv/.installed

# Not its python, which a failed attempt leaves behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"perdure needs Python 3.11 or later. Name one, as in: make setup PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml requirements-dev.txt | $(BIN)/pip
	@echo "Installing the dependencies into .venv. The first time, this takes a few minutes."
	$(BIN)/python -m pip install --quiet --no-deps -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

demo: setup
	$(BIN)/perdure demo

test: setup
	$(BIN)/pytest -q -n 3

test-all: test
	$(BIN)/pytest -q -n 3 -m system

test-live: setup
	$(BIN)/pytest -q -m live --timeout 3600

chaos: setup
	$(BIN)/python -m tests.chaos.run --faults $(or $(FAULTS),200) --runs $(or $(RUNS),5000) --seed $(or $(SEED),1)

simulate: setup
	$(BIN)/python -m tests.simulation.run $(or $(SEEDS),5000)

fuzz: setup .fuzz/lib/atheris
	for target in $(or $(TARGETS),lenient_json codecs shell); do \
		PYTHONPATH=.fuzz/lib $(BIN)/python -m tests.fuzz.run $$target $(or $(DURATION),600) || exit 1; \
	done

.fuzz/lib/atheris: | setup
	$(BIN)/python -m pip install --quiet --target .fuzz/lib 'atheris>=3,<4'

bench: setup
	$(BIN)/python -m tests.benchmarks.run $(ARGS)

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against proto/baseline.binpb
	out=$$(mktemp -d) && $(call generate,$$out) && \
		diff -r -x '*.proto' -x __init__.py -x py.typed -x __pycache__ $$out/perdure/v1 proto/perdure/v1 \
		|| { echo "The generated code is out of date: run make proto."; exit 1; }

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

proto: setup
	$(call generate,proto)

freeze: setup
	$(BIN)/buf build proto --exclude-source-info -o proto/baseline.binpb
	$(BIN)/python -m tests.upgrades.freeze

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group dev -o requirements-dev.txt
