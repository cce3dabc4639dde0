PYTHON ?= python3
BIN := .venv/bin
DEMO := edgepack-runs/demo
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

.PHONY: setup demo test test-full lint test-tools

setup: .venv/installed
	@$(BIN)/python -m edgepack.boards.emulator

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/python scripts/demo_pictures.py $(DEMO)/pictures
	$(BIN)/edgepack optimize resnet20 --board odroid --emulate --data $(DEMO)/pictures --max-drop 2 -o $(DEMO)/fast.epk

test-tools: setup
	@scripts/install-packages qemu-system-arm openssh-server openssh-client cpio gcc util-linux \
		libc6-arm64-cross libc6-armhf-cross

test: test-tools
	$(PYTEST) -m "not slow"

test-full: test-tools
	$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
