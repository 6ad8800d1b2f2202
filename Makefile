PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := CMakeLists.txt $(wildcard csrc/*/*)

WORKERS := --numprocesses auto --maxprocesses 8 --dist loadfile
# Two threads, so that the kernels' threading is tested. They must not spin on a shared core.
SHARING := OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE

.PHONY: setup demo test test-triton sanitize neon install-check scale gpu-check gpu-builds lint format clean

setup: .venv/.built

.venv/.tools: constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) scikit-build-core nanobind cmake ninja 'setuptools>=77'
	touch $@

# The build tools live in the environment, so a change to one kernel recompiles one file.
# setuptools is for those of lm-eval's dependencies that come without a wheel.
INSTALL = PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --config-settings build-dir=build

.venv/.built: .venv/.tools pyproject.toml $(NATIVE)
	$(INSTALL) --config-settings cmake.define.LENGTHWISE_THIS_PROCESSOR=OFF \
		--editable '.[bench,datasets,dev,eval]'
	touch $@ .venv/.demo

# Only what the demo needs: no extras, and kernels for this processor alone.
.venv/.demo: .venv/.tools pyproject.toml $(NATIVE)
	rm -f .venv/.built
	$(INSTALL) --config-settings cmake.define.LENGTHWISE_THIS_PROCESSOR=ON --no-compile --editable .
	touch $@

demo: .venv/.demo
	$(BIN)/lengthwise demo

test: setup
	$(SHARING) $(BIN)/pytest $(WORKERS)

test-triton: setup
	$(SHARING) $(BIN)/pytest $(WORKERS) --triton --dist load tests/ops

sanitize: setup
	scripts/sanitize

neon: setup
	scripts/neon

install-check: setup
	scripts/install-check

scale: setup
	$(BIN)/lengthwise bench --suite text

# These two take the Python that is on the path, and neither build nor download anything.
gpu-check:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no CUDA device.')"
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m pytest $(WORKERS) --triton --dist load tests/ops
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m lengthwise bench --suite gpu --out runs/gpu-check

gpu-builds:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m tests.ops.triton_builds

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror csrc/*/*

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i csrc/*/*

clean:
	rm -rf .venv build
