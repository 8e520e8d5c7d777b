PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The GPU packages are large, so they are installed only where there is a GPU.
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo cuda)
# The tests' packages are installed with no bytecode, and each of their workers would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint check-install clean

run: $(VENV)/.installed
	$(BIN)/metasched tune gemm m=1024 n=1024 k=1024 $(if $(CUDA),dtype=float16 layout=nt) --seconds 10

# Tests start hundreds of workers. Some only wait for those, so one more runs than there are cores.
test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n $(shell expr $$(nproc) + 1) --maxprocesses 8 --dist loadgroup

# mypy and import-linter do not follow the mapping of folders in pyproject.toml, so they read an installed copy.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install -q --no-deps --no-compile --target build/installed .
	cd build/installed && $(BIN)/mypy --strict --config-file $(CURDIR)/pyproject.toml --cache-dir $(CURDIR)/.mypy_cache metasched
	cd build/installed && $(BIN)/lint-imports --no-cache $(CURDIR)/pyproject.toml

check-install:
	bash .ci/check-install $(PYTHON)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "metasched needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.$(if $(CUDA),[cuda])'
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e '.[dev$(if $(CUDA),$(comma)cuda)]'
	touch $@ $(VENV)/.installed

comma := ,
