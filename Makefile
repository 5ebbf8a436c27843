PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export MLFLOW_DISABLE_TELEMETRY := true
export AWS_EC2_METADATA_DISABLED := true

.PHONY: demo test test-long test-team test-pretrained test-oldest test-install lint bench soak

demo: $(VENV)/.base
	$(BIN)/trackstop demo

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadfile

# The tests that start a browser, ranks or many processes.
test-long: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadfile -m long

# Starts PostgreSQL, MySQL, an S3 service and MLflow servers on loopback.
test-team: $(VENV)/.test $(VENV)/.team $(VENV)/.mlflow-2
	$(BIN)/pytest -n 2 --dist loadfile -m team

# Downloads four small models, and serves each kind of model from a clean environment.
test-pretrained: $(VENV)/.test $(VENV)/.timm
	PYTHONPATH=$(abspath $(VENV)/timm) $(BIN)/pytest -n 2 -m pretrained tests/pretrained

# The suite on the oldest torch and MLflow that pyproject.toml allows.
test-oldest:
	$(MAKE) test test-long VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# The demo, installed outside the checkout from a wheel and from a git URL.
test-install: $(VENV)/.lint
	PYTHON=$(BIN)/python bash .ci/install-check

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

BENCHMARKS ?= logging_cost artifacts snapshots frozen uploads witness regularizers averaging_cost whole_script frameworks registry pretrained
bench: $(VENV)/.test
	set -e; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py; done

soak:
	$(MAKE) bench BENCHMARKS="soak soak_machines scale"

CONSTRAINTS ?= constraints.txt
$(VENV)/.base: pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) -e .
	touch $@

$(VENV)/.mlflow-2: $(VENV)/.base
	$(PYTHON) -m venv $(VENV)/mlflow-2
	$(VENV)/mlflow-2/bin/pip install --quiet 'mlflow==2.22.*' 'sqlalchemy<2.1'
	touch $@

$(VENV)/.timm: $(VENV)/.test .ci/install-timm
	PYTHON=$(BIN)/python bash .ci/install-timm $(VENV)/timm
	touch $@

$(VENV)/.test $(VENV)/.team $(VENV)/.lint: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) -e '.[$*]'
	touch $@
