PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Why do some birds migrate? Answer in three sentences.

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
CSRC := $(wildcard csrc/*/*.* csrc/*/*/*.*)
STUB := src/whimbrel/_native.pyi
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: run test lint format clean

run: .venv/installed
	$(BIN)/whimbrel generate $(MODEL) "$(PROMPT)" --quantization int8

test: .venv/installed .venv/tools
	$(BIN)/pytest -m "not slow" -n 2 --dist loadfile

lint: .venv/tools $(STUB)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CSRC)

format: .venv/tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CSRC)

clean:
	rm -rf .venv build dist $(STUB)

.venv/created: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) --group build
	touch $@

# Editable, and rebuilt in place when the C++ changes.
.venv/installed: .venv/created CMakeLists.txt cmake/prerequisites.cmake $(CSRC)
	@echo "Compiling the kernels; the first time takes a few minutes."
	$(PIP) --no-build-isolation --config-settings build-dir=build/native --editable .
	touch $@

# The build generates it, and type checkers look for it beside the sources.
$(STUB): .venv/installed
	cp build/native/_native.pyi $@

.venv/tools: .venv/created
	$(PIP) --group test --group lint
	$(PIP) --no-deps --group test-no-deps
	touch $@
