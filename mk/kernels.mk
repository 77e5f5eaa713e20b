# test-kernels   the softmax in Rust, in C and through nanobind, on NumPy, torch, JAX and MXNet, and
#                what extensions can count on
#                test-kernels-sim has their streams, on the simulated CUDA driver
# bench-kernels  the cost of their calls beside nanobind, rust-numpy and tvm-ffi

KERNEL_ENVIRONMENTS := main $(if $(VERSION_mxnet),mxnet)

.PHONY: test-kernels test-kernels-sim bench-kernels $(foreach stem,rust-kernels test-kernels,$(KERNEL_ENVIRONMENTS:%=$(stem)-%))
test: $(call if_installed,$(CXX),test-kernels)
bench: bench-kernels
test-kernels: $(KERNEL_ENVIRONMENTS:%=test-kernels-%) test-kernels-sim

# An environment that has the main one's version of Python shares its build.
kernel_builder = $(if $(filter $(VERSION_main),$(VERSION_$(1))),main,$(1))
kernel_build = $(PYO3_BUILD)$(filter-out -main,-$(call kernel_builder,$(1)))

$(KERNEL_ENVIRONMENTS:%=rust-kernels-%): rust-kernels-%: $(VENVS)/%/.requirements $(TOOLS)
	PYO3_PYTHON=$(abspath $(VENVS))/$(call kernel_builder,$*)/bin/python PYO3_BUILD_EXTENSION_MODULE=1 \
		cargo build --quiet --manifest-path interop/pyo3/Cargo.toml --locked --target-dir $(call kernel_build,$*)
	@$(call pyo3_modules,$(call kernel_build,$*)/debug)

$(KERNEL_ENVIRONMENTS:%=test-kernels-%): test-kernels-%: $(VENVS)/%/.dlbridge rust-kernels-%
	PYTHONPATH=$(call kernel_build,$*)/debug:benches:interop/python $(VENVS)/$*/bin/python -m pytest \
		interop/kernels$(if $(filter-out main,$*),/test_softmax.py) $(PYTEST_ARGS)

test-kernels-sim: $(INSTALLED) $(SIMULATOR) rust-kernels-main
	DLBRIDGE_SIMULATOR=$(SIMULATOR) PYTHONPATH=$(PYO3_BUILD)/debug:interop/kernels $(PYTHON) -m pytest \
		interop/cuda/test_extensions.py $(PYTEST_ARGS)

bench-kernels: $(INSTALLED) pyo3-release
	PYTHONPATH=$(PYO3_BUILD)/release:benches $(PYTHON) interop/kernels/calls.py
