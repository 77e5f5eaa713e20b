.PHONY: rust-kernels-free-threaded test-races bench-python bench-processes

# The Makefile has the recipe that these share.
test-main: ## The Python tests on NumPy, torch, JAX, Arrow, TVM and other current frameworks
test-mxnet: ## The Python tests on MXNet and DGL
test-tensorflow: ## The Python tests on TensorFlow
test-megengine: ## The Python tests on MegEngine
test-old-torch: ## The Python tests on older versions of torch, JAX and pyarrow
test-free-threaded: $(if $(VERSION_free-threaded),test-races) ## The Python tests and test-races, without the GIL

# Modules that torch imports would turn the GIL back on.
WITH_free-threaded := PYTHON_GIL=0

RACES_BUILD := $(PYO3_BUILD)-free-threaded

rust-kernels-free-threaded: $(VENVS)/free-threaded/.requirements
	$(call pyo3_cargo,free-threaded,build) --quiet --package probes --target-dir $(RACES_BUILD)
	ln -sf libprobes.so $(RACES_BUILD)/debug/probes.so

test-races: $(VENVS)/free-threaded/.dlbridge rust-kernels-free-threaded ## Threads that race in a Rust extension, without the GIL
	PYTHONPATH=$(RACES_BUILD)/debug $(VENVS)/free-threaded/bin/python -m pytest \
		interop/pyo3/test_races.py $(PYTEST_ARGS)

bench-python: $(INSTALLED) ## Exchange, copies and everyday calls, beside NumPy, torch and others
	$(PYTHON) benches/run.py $(BENCH_ARGS)

bench-processes: $(INSTALLED) ## Sending tensors to other processes
	$(PYTHON) benches/processes.py
