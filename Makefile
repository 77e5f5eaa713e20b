# demo      a torch tensor goes through Rust to NumPy and back, over the same memory; then one Rust
#           kernel answers torch, NumPy and JAX each in its own type
# test      lint, the Rust tests, and the Python tests on NumPy, torch, JAX, MXNet and DGL
# test-all  also TensorFlow, MegEngine, an old torch and Arm, as `test` does under CI=true
# bench     ratios to the peers
# dist      the wheel and the source distribution, in dist/

VENVS ?= .venvs
CARGO_TARGET_DIR ?= target
PYTEST_ARGS ?=

.DEFAULT_GOAL := test
.DELETE_ON_ERROR:
.PHONY: demo test test-all lint test-rust bench bench-rust bench-python bench-processes dist clean

# Each environment has a list in interop/python/environments, and these Pythons, best first.
ENVIRONMENTS := main mxnet tensorflow megengine old-torch
PYTHONS_main := 3.11 3.12 3.13 3.14 3.10
PYTHONS_mxnet := 3.11 3.10
PYTHONS_tensorflow := 3.11 3.12 3.13
PYTHONS_megengine := 3.10
PYTHONS_old-torch := 3.11 3.12

# A recipe that runs $(PYTHON) and imports dlbridge depends on $(INSTALLED).
BIN := $(abspath $(VENVS))/main/bin
PYTHON := $(BIN)/python
TOOLS := $(VENVS)/main/.requirements
INSTALLED := $(VENVS)/main/.dlbridge

WHEELS := $(CARGO_TARGET_DIR)/wheels
# Directories are listed too, so that removing a file counts as a change.
SOURCES := Cargo.toml Cargo.lock pyproject.toml $(wildcard build.rs) $(shell find src) \
	$(shell find python -type f -not -name '*.pyc' -not -name '*.so')

# $(1) is the environment; $(2) and $(3) are the version and path of its Python.
define environment
VERSION_$(1) := $(2)

$(VENVS)/$(1)/.requirements: interop/python/environments/$(1).txt
	test -x $(VENVS)/$(1)/bin/pip || $(3) -m venv $(VENVS)/$(1)
	$(VENVS)/$(1)/bin/python -m pip install --quiet --requirement $$<
	touch $$@

$(VENVS)/$(1)/.dlbridge: $(VENVS)/$(1)/.requirements $(WHEELS)/$(2)/.built
	$(VENVS)/$(1)/bin/python -m pip install --quiet --no-deps --force-reinstall $(WHEELS)/$(2)/*.whl
	touch $$@

$(WHEELS)/$(2)/.built: INTERPRETER := $(3)

test-$(1): $(VENVS)/$(1)/.dlbridge
	$(VENVS)/$(1)/bin/python -m pytest interop/python --environment=$(1) $$(PYTEST_ARGS)
endef

define missing_environment
$(VENVS)/$(1)/.requirements $(VENVS)/$(1)/.dlbridge:
	@echo "The $(1) environment needs one of these Pythons: $(PYTHONS_$(1))" >&2; false

test-$(1):
	@echo "SKIPPED the $(1) suite, which needs one of these Pythons: $(PYTHONS_$(1))"
	@test "$$(CI)" != true
endef

declare = $(if $(2),$(call environment,$(1),$(firstword $(2)),$(lastword $(2))),$(call missing_environment,$(1)))
$(foreach name,$(ENVIRONMENTS),$(eval $(call declare,$(name),\
	$(shell scripts/find-python $(VENVS)/$(name) $(PYTHONS_$(name))))))
.PHONY: $(ENVIRONMENTS:%=test-%)

# A build directory for each Python, since PyO3 is compiled anew whenever the interpreter changes.
$(WHEELS)/%/.built: $(SOURCES) | $(TOOLS)
	rm -rf $(@D)
	$(BIN)/maturin build --release --locked --interpreter $(INTERPRETER) --out $(@D) \
		--target-dir $(CARGO_TARGET_DIR)/python$*
	touch $@

demo: $(INSTALLED) rust-kernels-main
	$(PYTHON) examples/demo.py
	@echo
	PYTHONPATH=$(PYO3_BUILD)/debug $(PYTHON) examples/softmax/one_kernel.py

test: lint test-rust test-main test-mxnet
test-all: test test-tensorflow test-megengine test-old-torch
ifeq ($(CI),true)
test: test-tensorflow test-megengine test-old-torch
endif

lint: $(INSTALLED)
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings
	PYO3_PYTHON=$(PYTHON) cargo clippy --locked --all-targets --all-features -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(PYTHON) -m mypy.stubtest dlbridge

test-rust:
	cargo test --locked --features "$(TEST_FEATURES)"
	DLBRIDGE_SIMD=portable cargo test --locked --features "$(TEST_FEATURES)" --tests
	DLBRIDGE_SIMD=avx2 cargo test --locked --features "$(TEST_FEATURES)" --lib --test api

bench: bench-python bench-processes bench-rust

bench-python: $(INSTALLED)
	$(PYTHON) benches/run.py $(BENCH_ARGS)

bench-processes: $(INSTALLED)
	$(PYTHON) benches/processes.py

bench-rust:
	cargo bench --locked --features "$(BENCH_FEATURES)"

dist: $(TOOLS)
	$(BIN)/maturin build --release --locked --sdist --interpreter $(PYTHON) --out dist

clean:
	rm -rf $(CARGO_TARGET_DIR) $(VENVS) dist

# $(call if_installed,TOOLS,SUITES) is those suites, or a target that says why they are skipped.
absent = $(firstword $(foreach tool,$(1),$(if $(shell command -v $(tool)),,$(tool))))
if_installed = $(if $(call absent,$(1)),$(2:%=skip-%@$(call absent,$(1))),$(2))

skip-%:
	@echo "SKIPPED $(subst @, because this machine has no ,$*)"
	@test "$(CI)" != true

# Make expands a prerequisite as it reads it, so the paths that fragments share are set here, and
# their order does not matter.
SIM_BUILD := $(abspath $(CARGO_TARGET_DIR))/cuda-sim
SIMULATOR := $(SIM_BUILD)/libcuda.so.1
PYO3_BUILD := $(abspath $(CARGO_TARGET_DIR))/pyo3
TEST_FEATURES := capi ndarray dlpark serde cudarc

include $(sort $(wildcard mk/*.mk))
