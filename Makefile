PYTHON ?= python3
VENV ?= .venv
EXTRAS := .[dashboard,otel,prometheus,reload]
BIN := $(VENV)/bin
# pip's output is shown only if it fails.
install = $(BIN)/python -m pip install $(1) >$(VENV)/pip.log 2>&1 || { cat $(VENV)/pip.log; false; }
export PIP_DISABLE_PIP_VERSION_CHECK = 1
# Tests start many interpreters, and each would otherwise compile everything again.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: help demo dashboard test test-long docs lint platforms format bench chaos soak model-check flows fuzz firefox django-load surroundings clean

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' Makefile

demo: $(VENV)/.runtime ## Watch jobs succeed, retry, wait and be cancelled, on SQLite
	@$(BIN)/python examples/demo.py $(if $(DASHBOARD),--dashboard)

dashboard: ## The demo, with the dashboard and live data
	@$(MAKE) --no-print-directory demo DASHBOARD=1

test: $(VENV)/.dev ## Lint, types and the test suite, on SQLite and Postgres
	@$(MAKE) --no-print-directory -j2 lint $(VENV)/.compiled
	$(BIN)/pytest -n 5 --dist worksteal -m 'not long and not again_on_postgres' $(ARGS)

test-long: platforms ## The tests of ten seconds or more, and the upper layers again on Postgres
	$(BIN)/pytest -n 3 -m 'long or again_on_postgres' $(ARGS)

lint: $(VENV)/.dev ## Style, types and the layers' import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

platforms: $(VENV)/.dev ## Types, as on macOS and on Windows
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32

format: $(VENV)/.dev ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.docs ## The manual as a searchable site, in build/site; fails on a broken link
	$(BIN)/mkdocs build

bench: $(VENV)/.dev ## Measure against other queues; ARGS=drain is the short run
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/.dev ## Inject faults into real processes and check that no job is lost
	$(BIN)/python -m tests.chaos $(ARGS)

soak: $(VENV)/.dev ## Ten minutes of mixed load, checking that nothing grows
	$(BIN)/python -m tests.soak $(ARGS)

model-check: $(VENV)/.dev ## The property tests and the model check, at length
	$(BIN)/pytest tests/properties tests/drivers/test_encodings.py tests/limits/test_limits_ahead.py --hypothesis-profile=long --timeout=0 $(ARGS)

flows: $(VENV)/.dev ## 20,000 generated flows on each database, and each rule of replay broken in turn
	QUEUE_RUNTIME_TEST_FLOWS=20000 $(BIN)/pytest tests/workflows/test_generated.py -m '' -n 3 --maxschedchunk 1 $(ARGS)

fuzz: $(VENV)/.dev ## The parsers, on many more inputs than the test suite gives them
	$(BIN)/pytest tests/fuzz -n 2 --hypothesis-profile=long --timeout=0 $(ARGS)

django-load: $(VENV)/.dev ## 10,000 jobs on Django's connections: kept, pooled and across a restart
	QUEUE_RUNTIME_TEST_DJANGO_JOBS=10000 $(BIN)/pytest tests/django/test_connections.py -m '' -s --timeout=900 $(ARGS)

firefox: $(VENV)/.dev ## The dashboard's Back button in Firefox; needs geckodriver
	@$(call install,--group firefox)
	$(BIN)/pytest tests/dashboard/in_firefox.py $(ARGS)

surroundings: $(VENV)/.dev ## The suite on PgBouncer, uvloop and other versions of everything
	$(BIN)/python -m tests.surroundings $(ARGS)

clean: ## Remove environments, caches and build output
	rm -rf .venv* build dist *.egg-info .hypothesis .*_cache

$(BIN)/python:
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	@echo "Setting up $(VENV)..."
	@$(call install,--editable ".[dashboard]")
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	@echo "Installing the development tools..."
	@$(call install,--no-compile --upgrade "pip>=25.1")
	@$(call install,--no-compile --editable "$(EXTRAS)" --group dev)
	@touch $@ $(VENV)/.runtime

# Compiles what the tests import, once and not in each of their processes. pip would compile far more.
$(VENV)/.compiled: $(VENV)/.dev
	@$(BIN)/pytest --collect-only >/dev/null; touch $@

$(VENV)/.docs: $(VENV)/.dev
	@$(call install,--group docs)
	@touch $@
