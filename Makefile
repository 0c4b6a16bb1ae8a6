# Each target but gpu makes the environment that it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
JOBS ?= 2
# What the audit compiles with the oldest Triton.
OLD_TRITON ?= triton
# The reduced audit has fewer cases of attention.
AUDIT ?= paper

BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=$(JOBS) --dist=loadfile
SOURCES := pyproject.toml setup.py $(wildcard csrc/*.cpp csrc/common/* csrc/cpu/*)

.PHONY: demo test test-slow test-torches lint site bench gpu gpu-audit audit-triton-3.6 clean

demo: $(VENV)/.installed
	$(BIN)/python -m lbd demo

test: $(VENV)/.extra-dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: $(VENV)/.extra-dev
	$(PYTEST) -m slow $(ARGS)

# The oldest and the newest that the docs name.
test-torches:
	.ci/torch 2.10.0
	.ci/torch 2.14.1

lint: $(VENV)/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

site: $(VENV)/.extra-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site

bench: $(VENV)/.extra-bench
	$(BIN)/python -m bench $(ARGS)

# In the caller's own environment, which has a GPU build of torch. It needs no network.
gpu:
	PYTHONPATH=python_api$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m bench gpu $(ARGS)

gpu-audit: $(VENV)/.extra-dev audit-triton-3.6
	$(BIN)/python -m bench gpu-audit --preset $(AUDIT)

audit-triton-3.6: $(VENV)/.extra-dev $(VENV)/triton-3.6/.installed
	PYTHONPATH=$(VENV)/triton-3.6 $(BIN)/python -m bench gpu-audit --only $(OLD_TRITON) --out bench-out/triton-3.6 --preset $(AUDIT)

clean:
	rm -rf $(VENV) build dist *.egg-info _lbd_cpu.*so

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	touch $@

$(VENV)/triton-3.6/.installed: $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) 'triton==3.6.*'
	touch $@

# The build goes on without a compiler, so a stale binary must not outlive a failed one.
$(VENV)/.installed: $(VENV)/.torch $(SOURCES)
	rm -f _lbd_cpu.*so
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# torch is named again, or the newest torchvision would bring another. bench/vision.py explains
# the rest, without which no example that imports transformers would run here.
$(VENV)/.extra-%: $(VENV)/.torch $(SOURCES)
	rm -f _lbd_cpu.*so
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	site=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))') \
	  && cp bench/vision.py $$site/_lbd_vision.py \
	  && echo 'import _lbd_vision; _lbd_vision.allow_torchvision()' >$$site/_lbd_vision.pth
	touch $@ $(VENV)/.installed
