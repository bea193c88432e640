# Each target sets up what it needs in a local virtual environment.
# Prefer the version in .python-version, which every extra supports. Any later python3 runs all but the Ray tests.
PINNED_VERSION := $(shell cat .python-version)
PYTHON ?= $(if $(call find_python,python$(PINNED_VERSION)),python$(PINNED_VERSION),python3)
VENV ?= .venv
BIN := $(VENV)/bin

# find_python expands to the executable behind the command $1, or to nothing if it is missing or too old. In this
# directory pyenv offers only the version in .python-version, so the command is also tried from the root directory.
PRINT_IF_SUPPORTED := -c 'import sys; print(sys.executable) if sys.version_info >= (3, 14) else sys.exit(1)'
find_python = $(shell ($1 $(PRINT_IF_SUPPORTED) || (cd / && $1 $(PRINT_IF_SUPPORTED))) 2>/dev/null)

SMOKE_SCRIPTS := $(filter-out benchmarks/common.py,$(wildcard benchmarks/*.py examples/*.py))
SMOKE_TARGETS := $(addprefix smoke/,$(sort $(SMOKE_SCRIPTS)))

# The tests start many processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow smoke $(SMOKE_TARGETS) lint example golden check-venv

demo: $(VENV)/installed-chips
	$(BIN)/evoctl train Pendulum-v1
	$(BIN)/evoctl export --target c --target python
	$(BIN)/evoctl verify --chip cortex-m4f

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n auto $(TESTS)

test-slow: $(VENV)/installed-slow-tests
	$(BIN)/pytest -q -n auto -m slow $(TESTS)

smoke: $(SMOKE_TARGETS)

# Runs one script in a temporary directory: a benchmark with --smoke, an example unchanged.
# At these sizes, more BLAS threads only add CPU time.
$(SMOKE_TARGETS): smoke/%: $(VENV)/installed-dev
	@echo "== $*"
	@directory=$$(mktemp -d) && trap 'rm -rf "$$directory"' EXIT && cd "$$directory" && \
		OPENBLAS_NUM_THREADS=1 "$(abspath $(BIN))/python" "$(CURDIR)/$*" $(if $(filter benchmarks/%,$*),--smoke)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites the committed example from its controller file, after a change to the templates.
example: $(VENV)/installed-chips
	$(BIN)/evoctl export firmware_out/example --name swing_up --dir firmware_out/example

# Rewrites tests/golden after a deliberate change. Review the diff: it shows what users will see change.
golden: $(VENV)/installed-dev
	EVOCTL_UPDATE_GOLDEN=1 $(BIN)/pytest -q -m '' tests/test_golden.py

$(VENV)/installed-%: pyproject.toml | check-venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

check-venv: | $(BIN)/pip
	@$(BIN)/python $(PRINT_IF_SUPPORTED) >/dev/null || { \
		echo "$(VENV) does not run Python 3.14 or later. Delete it and run make again, or set VENV to a new directory." >&2; \
		exit 1; }

$(BIN)/pip:
	@test -n "$(call find_python,$(PYTHON))" || { \
		echo "evoctl requires Python 3.14 or later, and $(PYTHON) is older or missing. Select one with: make PYTHON=python3.15" >&2; \
		exit 1; }
	"$(call find_python,$(PYTHON))" -m venv $(VENV)
