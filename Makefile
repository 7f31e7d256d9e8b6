PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test faults integration lint benchmark install

demo: $(READY)
	$(BIN)/scalability demo

test: $(READY)
	$(BIN)/python -m pytest -m "not integration and not faults"

faults: $(READY)
	$(BIN)/python -m pytest -m faults tests/faults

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
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/long_job.py
	$(BIN)/python benchmarks/large_job.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/traces.py
	$(BIN)/python benchmarks/collectives.py
	$(BIN)/python benchmarks/diagnosis_speed.py
	$(BIN)/python benchmarks/diagnosis_accuracy.py

install: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
