PYTHON ?= python3
BIN := .venv/bin
# Each marks an install: of what training needs, and of that with the extras, the peers and the tools.
TRAINS := .venv/trains
READY := .venv/ready
PIP_FLAGS ?= --no-compile
INSTALL = $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable

.PHONY: setup train test test-slow acceptance check docs bench gpu-check constraints

setup: $(READY)

$(TRAINS): pyproject.toml constraints.txt
	@echo 'Installing PyTorch and the other requirements into .venv, which takes a few minutes.'
	$(INSTALL) .
	touch $@

$(READY): pyproject.toml constraints.txt
	$(INSTALL) '.[dev]'
	touch $(TRAINS) $@

train: $(TRAINS)
	$(BIN)/lightning-llm fit --config configs/pretrain.yaml

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'slow and not acceptance' --numprocesses 2 --dist loadfile --no-loadscope-reorder \
	  --durations 15

acceptance: $(READY)
	$(BIN)/pytest -m acceptance --timeout 3600 $(ARGS)

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, since a machine with a GPU may have no network. Without .venv it takes PYTHON as it is.
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

# Records what is installed as tested. torch pins its own GPU libraries, which differ by platform.
constraints: $(READY)
	{ echo '# The versions that the tests ran with. Rewrite it with: make constraints'; \
	  $(BIN)/pip list --format freeze --exclude-editable | grep -viE '^(nvidia-|cuda-|triton=|pip=|setuptools=)'; \
	} > constraints.txt
