PYTHON ?= python3
BIN := .venv/bin
# Marks that evalkit alone is installed, and that the extras and the developers' tools are too.
CORE := .venv/.core
READY := .venv/.ready
EVERYTHING := .[adapters,concepts,gguf,lm-eval,dev]

.PHONY: install demo test test-slow lint check keywords leaderboard bench sweep lowest gpu-check clean

install: $(READY)

$(CORE): PACKAGES := .
$(READY): PACKAGES := $(EVERYTHING)
$(CORE) $(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '$(PACKAGES)'
	@# pip would compile on one core. As with pip, a package's file for another Python version is no error.
	$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib evalkit || true
	touch $(CORE) $@

demo: $(CORE)
	$(BIN)/evalkit leaderboard suites/demo.toml --out demo

test: $(READY)
	$(BIN)/python -m pytest --quiet --numprocesses 2 --dist worksteal

test-slow: $(READY)
	$(BIN)/python -m pytest --quiet --numprocesses 2 --dist worksteal -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check: lint test

keywords: $(READY)
	$(BIN)/python scripts/write_keywords.py

leaderboard: $(CORE)
	for suite in small methods caches; do $(BIN)/evalkit leaderboard suites/$$suite.toml || exit; done

bench: $(READY)
	$(BIN)/python -m benchmarks.speed

sweep: $(READY)
	$(BIN)/python -m benchmarks.architectures
	CROSS_ALL=1 $(BIN)/python -m pytest --quiet -m "" tests/test_crossed.py

lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	grep -oE '"[a-z0-9_-]+>=[0-9.]+' pyproject.toml | grep -v setuptools | tr -d '"' | sed 's/>=/==/' > .venv-lowest/pins.txt
	.venv-lowest/bin/python -m pip install --quiet --constraint .venv-lowest/pins.txt --editable '$(EVERYTHING)'
	.venv-lowest/bin/python -m pytest --quiet --numprocesses 2

gpu-check: $(READY)
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "gpu-check needs a CUDA GPU.")'
	HF_HUB_OFFLINE=1 $(BIN)/python -m pytest --quiet tests/test_gpu.py
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu_check

clean:
	rm -rf .venv .venv-lowest demo
