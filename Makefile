PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# Many institutes run a server of this version.
OLD_MLFLOW := $(VENV)/mlflow2
BENCHMARKS := step_cost itwinai_report startup overhead long_job large_job growth traces \
	collectives diagnosis_speed findings devices diagnosis_accuracy forecasts refusals
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test faults integration lint benchmark install

demo: $(READY)
	$(BIN)/scalability demo

test: $(READY)
	$(BIN)/python -m pytest -m "not integration and not faults"

faults: $(READY)
	$(BIN)/python -m pytest -m faults tests/faults

integration: $(READY) $(OLD_MLFLOW)/.installed
	$(BIN)/python -m pytest -m integration

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A script fails if it misses a target. The others still run.
benchmark: $(READY)
	status=0; for name in $(BENCHMARKS); do \
		$(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

install: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@

$(OLD_MLFLOW)/.installed: | $(READY)
	$(PYTHON) -m venv $(OLD_MLFLOW)
	$(OLD_MLFLOW)/bin/python -m pip install 'mlflow==2.22.*' 'sqlalchemy<2.1' 'setuptools<80'
	touch $@
