# docs/performance.md has the figures that these print.

BENCHMARKS := python kernels rust c cuda-counts
.PHONY: $(BENCHMARKS:%=bench-%)

bench-python: $(INSTALLED)
	$(PYTHON) benches/run.py $(BENCH_ARGS)
	$(if $(BENCH_ARGS),,$(PYTHON) benches/processes.py)

bench-kernels: export PYTHONPATH := $(RELEASE_KERNELS):interop/kernels
bench-kernels: $(INSTALLED) release-kernels
	$(PYTHON) benches/kernel_calls.py
	$(PYTHON) benches/operator_calls.py
	$(PYTHON) benches/pyo3_calls.py

bench-rust:
	cargo bench --locked

bench-c: $(C_LIBRARY)
	$(CC) -std=c11 -O3 -march=native -Wall -Wextra -Werror -Iinclude benches/c_calls.c \
		$(C_BUILD)/release/libdlbridge.a $$(cat $(C_LIBRARY)) -o $(C_BUILD)/c_calls
	$(C_BUILD)/c_calls

bench-cuda-counts: $(INSTALLED) $(SIMULATOR)
	$(SIMULATED) PYTHONPATH=interop/cuda $(PYTHON) benches/cuda/counts.py
	$(SIMULATED) PYTHONPATH=interop/cuda $(PYTHON) benches/cuda/driver_calls.py
