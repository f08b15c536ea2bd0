PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
IMAGE ?= bids/m2gi

.PHONY: install demo test docs benchmark image test-image test-cluster

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[raw,test]"
	touch $@

demo: install
	$(BIN)/python -m bids_m2gi.simulate.demo demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

docs: install
	$(BIN)/python docs/options.py > docs/options.md

# Every figure in the docs but those that need a card.
benchmark: install
	set -e; for script in benchmarks/[a-z]*.py; do echo "## $$script"; $(BIN)/python $$script; done
	$(BIN)/python benchmarks/atlas.py --resolution 6 --every 0 --n-splits 2 --subjects 9 5
	$(BIN)/python benchmarks/atlas.py --resolution 6 --every 0 --n-splits 2 --subjects 90 50
	$(BIN)/python benchmarks/template.py accuracy planted ablations large
	$(BIN)/python benchmarks/template.py large --alone
	set -e; for part in accuracy groups cases; do $(BIN)/python benchmarks/augmentation.py $$part; done

image:
	docker build --tag $(IMAGE) --build-arg VERSION=$$(cat version) .

test-image:
	tests/deployment/image.sh $(IMAGE)

test-cluster: install
	PATH="$(abspath $(BIN)):$$PATH" tests/deployment/cluster.sh
