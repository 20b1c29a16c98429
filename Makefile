PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
KORNIA := .deps/kornia

SANITIZED := build/sanitized

.PHONY: demo test shuffled test-gpu sweeps lint asan

demo: $(VENV)/.gradguard
	$(BIN)/gradguard demo

test: $(VENV)/.gradguard $(KORNIA)/kornia
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

# The suite in random order. `make shuffled SEED=7` repeats the order of an earlier run.
SEED ?= $(shell date +%s)
shuffled: $(VENV)/.gradguard $(KORNIA)/kornia
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --shuffle $(SEED)

# With whichever Python has a CUDA build of torch and this package. It installs nothing and needs no network.
test-gpu:
	$(GPU_PYTHON) benchmarks/on_a_gpu.py

sweeps: $(VENV)/.gradguard
	$(BIN)/python -m pytest --sweep tests/conformance tests/repair tests/rules
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --sweep -n auto --dist worksteal tests/programs
	$(BIN)/python -m pytest --sweep -n auto tests/no_harm
	$(BIN)/python tests/sweeps/operators.py

lint: $(VENV)/.gradguard
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# -S and -P keep the editable install and the checkout off the path, so that only the sanitized build can be imported.
# libstdc++ is preloaded for the sanitizer to find its `throw`. Python itself would fail a leak check.
asan: $(VENV)/.gradguard
	$(PIP) --no-deps --upgrade --target $(SANITIZED) --config-settings cmake.define.GRADGUARD_SANITIZE=ON .
	PYTHONPATH="$(abspath $(SANITIZED)):$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')" \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 OMP_NUM_THREADS=1 \
	$(BIN)/python -S -P -m pytest tests/ops --capture=sys -q -k "cpu and not (compiles or opcheck or gradcheck)"

# The whole suite with the oldest torch and Lightning that pyproject.toml allows, and with the newest. Not part of CI.
.PHONY: versions
versions: versions-oldest versions-newest

floor = $(shell sed -n 's/^ *"$(1)>=\(.*\)",$$/\1/p' pyproject.toml)
versions-oldest: PAIR = torch==$(call floor,torch) $(addsuffix ==$(call floor,lightning),lightning pytorch-lightning)
versions-newest: PAIR = torch lightning
versions-%: $(KORNIA)/kornia
	$(PYTHON) -m venv --clear build/$@
	build/$@/bin/python -m pip install --quiet $(PAIR) --editable ".[dev]"
	OMP_NUM_THREADS=1 build/$@/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile

# torch goes in first and pinned, so that nothing else pulls in another build of it.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	touch $@

$(VENV)/.gradguard: $(VENV)/.torch pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/* configs/*)
	$(PIP) --editable ".[dev]"
	$(BIN)/python -m compileall -q gradguard  # for the tests' many processes, where Python may not cache by itself
	touch $@

# An old release with a real fault in it, kept apart from the environment.
$(KORNIA)/kornia: | $(VENV)/.torch
	$(PIP) --no-deps --target $(KORNIA) kornia==0.1.4
