PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test integration lint benchmark install

demo: $(READY)
	$(BIN)/scalability demo

test: $(READY)
	$(BIN)/python -m pytest -m "not integration"

integration: $(READY)
	$(BIN)/python -m pytest -m integration

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(READY)
	$(BIN)/python benchmarks/step_cost.py
	$(BIN)/python benchmarks/itwinai_report.py
	$(BIN)/python benchmarks/traces.py
	$(BIN)/python benchmarks/collectives.py
	$(BIN)/python benchmarks/diagnosis_speed.py
	$(BIN)/python benchmarks/diagnosis_accuracy.py

install: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
