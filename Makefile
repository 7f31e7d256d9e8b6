PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# Many institutes run a server of this version.
OLD_MLFLOW := $(VENV)/mlflow2
BENCHMARKS := step_cost itwinai_report startup overhead long_job large_job growth traces \
	collectives diagnosis_speed findings devices diagnosis_accuracy forecasts refusals layouts \
	training_logs failures until_stable month
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test faults integration lint benchmark install bytecode pins

demo: $(VENV)/.demo
	$(BIN)/scalability demo

test: bytecode
	$(BIN)/python -m pytest -m "not integration and not faults"

faults: bytecode
	$(BIN)/python -m pytest -m faults tests/faults

integration: bytecode $(OLD_MLFLOW)/.installed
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

# Where Python writes none, each of the tests' many processes would compile the packages again.
bytecode: $(READY)
	$(BIN)/python -m compileall -q profiling scalability_report tests/support

# Move every pin to the newest release that requirements-dev.txt allows.
pins:
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install -r requirements-dev.txt
	sed -i '2,$$d' constraints.txt
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' >>constraints.txt

$(READY): pyproject.toml requirements-dev.txt constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements-dev.txt -c constraints.txt
	touch $@ $(VENV)/.demo

# The demo needs only the package and torch.
$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e . $$(grep '^torch==' requirements-dev.txt)
	touch $@

$(OLD_MLFLOW)/.installed: tests/support/old-mlflow.txt | $(READY)
	$(PYTHON) -m venv $(OLD_MLFLOW)
	$(OLD_MLFLOW)/bin/python -m pip install -r $<
	touch $@
