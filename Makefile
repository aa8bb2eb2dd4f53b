# PYTHON needs only the `venv` module: it installs uv, which finds or downloads the version in .python-version.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
# Subprocesses would otherwise recompile the package, and idle OpenBLAS threads spin on other workers' cores.
PYTEST := PYTHONDONTWRITEBYTECODE= OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest -q

.PHONY: demo test test-slow interop lint trials bench

demo: .venv/.core
	$(BIN)/lora-atlas demo

test: .venv/.core
	$(PYTEST) -n 3 --dist loadfile -m 'not slow'

test-slow: .venv/.core
	$(PYTEST) -n 2 --dist loadfile -m slow

interop: .venv/.interop
	$(PYTEST) -n 2 --dist loadfile tests/interop

lint: .venv/.core
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

trials: .venv/.core
	$(PYTEST) -n 2 --long tests/integration/test_kills.py tests/integration/test_resilience.py tests/unit/kernels tests/unit/io

bench: .venv/.interop
	$(BIN)/python -m tests.benchmarks $(ONLY)

# `cache dir` fails if uv is absent, is an inactive pyenv shim, or is older than `required-version` in pyproject.toml.
UV := $(shell uv cache dir > /dev/null 2>&1 && echo uv)
ifeq ($(UV),)
UV := .uv/bin/uv
LOCAL_UV := $(UV)
endif

# `cd /` hides .python-version from pyenv, whose python3 shim can fail if that version is not installed.
.uv/bin/uv:
	checkout="$$PWD" && cd / && $(PYTHON) -m venv --clear "$$checkout/.uv"
	.uv/bin/python -m pip install --quiet --disable-pip-version-check uv

# A phony target is always remade, which replaces a .venv whose interpreter is broken or has another version.
# LDVERSION tells a free-threaded build (3.14t) from the default one.
VENV_VERSION := $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_config_var("LDVERSION"))' 2> /dev/null)
ifneq ($(VENV_VERSION),$(PYTHON_VERSION))
.PHONY: .venv/pyvenv.cfg
endif

.venv/pyvenv.cfg: | $(LOCAL_UV)
	rm -rf .venv
	$(UV) venv --python $(PYTHON_VERSION) .venv

# --python takes precedence over an activated environment and UV_PYTHON.
# pip is included so that `pip install` in the activated .venv does not modify another environment.
.venv/.core: .venv/pyvenv.cfg pyproject.toml | $(LOCAL_UV)
	$(UV) pip install --quiet --python .venv pip --editable '.[test]'
	touch $@

.venv/.interop: .venv/.core | $(LOCAL_UV)
	$(UV) pip install --quiet --python .venv --editable '.[interop]'
	touch $@
