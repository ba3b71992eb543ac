# Every target creates .venv first, if it is missing or out of date.
UV ?= $(or $(shell uv --version >/dev/null 2>&1 && echo uv),.uv/bin/uv)
BIN := .venv/bin
READY := .venv/.installed

# uv does not compile bytecode, so without this cache every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lab test lint docs distcheck quality bench

install: $(READY)

# Any python3 can fetch uv, with pip or with venv. It runs outside the checkout, where pyenv would
# require the version in .python-version.
.uv/bin/uv:
	@echo "Installing uv into .uv."
	@cd / && python3 -m pip install --quiet --only-binary :all: --upgrade --target "$(CURDIR)/.uv" uv \
	  || { python3 -m venv "$(CURDIR)/.uv" && "$(CURDIR)/.uv/bin/pip" install --quiet --only-binary :all: uv; } \
	  || { echo "Cannot install uv with python3. Install uv, or pip for python3, and run make again." >&2; exit 1; }

$(READY): pyproject.toml constraints.txt .python-version | $(filter .uv/bin/uv,$(UV))
	@echo "Installing into .venv. The first time downloads up to 3 GB."
	@grep -qsF "version_info = $$(cat .python-version)" .venv/pyvenv.cfg || $(UV) venv --quiet --clear --seed .venv
	$(UV) pip install --quiet --python .venv --only-binary :all: --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m workbench.retrieval.install
	touch $@

demo: $(READY)
	$(BIN)/workbench reproduce

lab: $(READY)
	$(BIN)/workbench lab notebooks

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The documentation site, in site/. A broken link or docstring is an error.
docs: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build --strict

# The main job from a wheel and from a git URL, each installed outside the checkout.
distcheck: | $(filter .uv/bin/uv,$(UV))
	UV="$(UV)" .ci/distcheck

# Accuracy on real data, pretrained models and the paper's full size. Needs ../shared/data.
quality: $(READY)
	$(BIN)/pytest -m quality --capture=no

bench: $(READY)
	$(BIN)/workbench bench
