PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := CMakeLists.txt $(wildcard csrc/*)

.PHONY: setup demo test lint format clean

setup: .venv/.built

.venv/.tools: constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) scikit-build-core nanobind cmake ninja 'setuptools>=77'
	touch $@

# The build tools live in the environment, so a change to one kernel recompiles one file.
# setuptools is for those of lm-eval's dependencies that come without a wheel.
.venv/.built: .venv/.tools pyproject.toml $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation \
		--config-settings build-dir=build --editable '.[bench,datasets,dev,eval]'
	touch $@

demo: setup
	$(BIN)/lengthwise demo

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror csrc/*

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i csrc/*

clean:
	rm -rf .venv build
