PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard src/leadline/native/*.hpp src/leadline/native/*.cpp)
READY := .venv/.ready

.PHONY: setup demo test lint format bench

setup: $(READY)

$(READY): pyproject.toml constraints.txt CMakeLists.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/leadline demo -o runs/demo --force

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

bench: $(READY)
	$(BIN)/python benchmarks/train_step.py
