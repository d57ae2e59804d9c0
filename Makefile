VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin

# Python compiles the few modules that are used, on first import, in place of all at install.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint requirements.txt
unexport PYTHONDONTWRITEBYTECODE

# The checks compile many small steps and run each briefly, so optimising them costs more than it saves.
LEVEL := 1
# Two processes run side by side, so each uses one thread for NumPy and PyTorch.
QUICK = OMP_NUM_THREADS=1 XLA_FLAGS="--xla_backend_optimization_level=$(LEVEL) --xla_llvm_disable_expensive_passes=true"

.PHONY: demo test slow lint contracts docs notebooks wheel gpu

demo: .venv/installed
	$(BIN)/mine-ib train

test: .venv/installed-test
	$(QUICK) $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

slow: .venv/installed-dev
	$(QUICK) $(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

contracts: contracts-jax contracts-torch

contracts-jax: LEVEL := 0
contracts-jax: MARKS := contract
contracts-torch: MARKS := contract and not long
contracts-%: .venv/installed-dev
	$(QUICK) KERAS_BACKEND=$* $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "$(MARKS)"

docs: .venv/installed-dev
	$(BIN)/python -m experiments.report
	$(BIN)/mkdocs build --strict --quiet

notebooks: .venv/installed-dev
	$(QUICK) $(BIN)/python notebooks/run.py notebooks/*.ipynb

wheel: .venv/installed-dev
	$(QUICK) .ci/wheel $(BIN)/python

# Needs a backend that sees a GPU, such as that of `pip install ".[gpu]"`. DATA contains mnist.
gpu: .venv/installed-dev
	$(BIN)/python -m pytest -q -m contract
	$(BIN)/python -m benchmarks.speed --part fit
	$(BIN)/python -m benchmarks.sweep $(DATA) --problems mnist digits --every 4
	$(BIN)/python -m benchmarks.large_networks
	$(BIN)/python -m experiments.gan_toys
	$(BIN)/python -m experiments.stacked_mnist $(DATA)/mnist
	$(BIN)/python -m experiments.reconstruction $(DATA)/mnist
	$(BIN)/python -m experiments.record $(DATA)/mnist
	$(BIN)/python -m experiments.report

$(BIN)/python$(VERSION):
	@$(PYTHON) -V 2>/dev/null | grep -qF "Python $(VERSION)." || { \
		echo "Install Python $(VERSION), the latest that TensorFlow supports, as python$(VERSION) on PATH or pass PYTHON=/its/path." >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml requirements.txt | $(BIN)/python$(VERSION)
	$(INSTALL) -e .
	touch $@

.venv/installed-test: pyproject.toml requirements.txt | $(BIN)/python$(VERSION)
	$(INSTALL) -e ".[test]"
	touch $@ .venv/installed

.venv/installed-dev: pyproject.toml requirements.txt | $(BIN)/python$(VERSION)
	$(INSTALL) -r requirements.txt -e ".[dev]"
	touch $@ .venv/installed .venv/installed-test
