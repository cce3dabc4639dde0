PYTHON ?= python3
BIN := .venv/bin
DEMO := edgepack-runs/demo
DEPLOY := $(BIN)/edgepack deploy --board odroid --emulate
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

.PHONY: setup demo test test-full lint test-tools

setup: .venv/installed
	@$(BIN)/python -m edgepack.boards.emulator

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(DEPLOY) resnet20 --out $(DEMO)/float
	$(BIN)/edgepack compress resnet20 --method int8 -o $(DEMO)/int8.epk
	$(DEPLOY) $(DEMO)/int8.epk --out $(DEMO)/int8
	$(BIN)/edgepack compress resnet20 --method lowrank --flops 0.5 -o $(DEMO)/half.epk
	$(BIN)/edgepack compress $(DEMO)/half.epk --method int8 -o $(DEMO)/half-int8.epk
	$(DEPLOY) $(DEMO)/half-int8.epk --out $(DEMO)/half-int8
	$(BIN)/edgepack report $(DEMO)/float $(DEMO)/int8 $(DEMO)/half-int8 --out $(DEMO)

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
