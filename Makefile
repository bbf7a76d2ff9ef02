# Each target installs what it needs into .venv. ARGS goes to the command: make bench ARGS="--quick --peers"

PYTHON ?= python3
BIN := .venv/bin

# The extra that suits the NVIDIA driver, or nothing without a GPU.
ifeq ($(origin CUDA_EXTRA),undefined)
CUDA_EXTRA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
	awk -F. 'NR == 1 && $$1 + 0 >= 525 { print ($$1 >= 580 ? "cuda13" : "cuda12") }')
endif

DEVICES := .venv/installed-vulkan $(CUDA_EXTRA:%=.venv/installed-%)
TOOLS := .venv/installed-dev

# Tests run on the CPU driver in .vulkan, if `make lavapipe` has put one there.
ifneq ($(wildcard .vulkan),)
LAVAPIPE := .vulkan/links
test test-full fuzz: export VK_DRIVER_FILES := $(abspath .vulkan)/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json
test test-full fuzz: export VK_ADD_LAYER_PATH := $(abspath .vulkan)/share/vulkan/explicit_layer.d
test test-full fuzz: export LD_LIBRARY_PATH := $(abspath .vulkan)/links$(LD_LIBRARY_PATH:%=:%)
endif

.PHONY: bench test test-full fuzz lint install lavapipe kompute
.NOTPARALLEL:

bench: $(DEVICES)
	$(BIN)/raster bench $(ARGS)

test-full: export RASTER_TEST_FULL := 1
test test-full: install $(LAVAPIPE)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -rfEs $(ARGS)

# Each of the three fuzzers runs for MINUTES.
MINUTES ?= 20
fuzz: install $(LAVAPIPE) .venv/installed-fuzz
	$(BIN)/python tests/fuzz_programs.py --minutes $(MINUTES)
	$(BIN)/python tests/fuzz_readers.py json -max_total_time=$$(($(MINUTES) * 60))
	$(BIN)/python tests/fuzz_readers.py mnn -max_total_time=$$(($(MINUTES) * 60))

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(DEVICES) $(TOOLS)

lavapipe: .vulkan/links

kompute: .venv/kompute/built

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "raster needs Python 3.11 or later, but $(PYTHON) is $$($(PYTHON) --version 2>/dev/null || echo missing)."; \
		echo "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; } >&2
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

.venv/kompute/built: tools/build_kp.sh | .venv/installed-vulkan
	tools/build_kp.sh .venv .venv/kompute
	@touch $@

.vulkan/lib/libvulkan_lvp.so:
	@command -v micromamba >/dev/null || { echo "Installing lavapipe needs micromamba on the PATH." >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(abspath .vulkan)" --override-channels --channel conda-forge \
		mesa-lavapipe vulkan-validation-layers libvulkan-loader

# Only these go on the library path, where all of .vulkan/lib would replace Python's own libraries.
# The layer needs a newer C++ library than many systems have, and NumPy loads that before it can.
.vulkan/links: | .vulkan/lib/libvulkan_lvp.so
	mkdir $@
	cd $@ && ln -s $(addprefix ../lib/,libvulkan.so.1 libVkLayer_khronos_validation.so libstdc++.so.6 libgcc_s.so.1) .
