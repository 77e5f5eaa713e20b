# test-pyo3   a separate PyO3 crate that takes and returns tensors, on NumPy, torch and JAX
# bench-pyo3  its call overhead beside dlpark and rust-numpy

.PHONY: test-pyo3 pyo3-release bench-pyo3
test: test-pyo3
bench: bench-pyo3

PYO3_OPTIONS := --manifest-path interop/pyo3/Cargo.toml --locked --target-dir $(PYO3_BUILD)

PYO3_MODULES := example peers probes softmax_rust
# $(1) is the profile's folder, from which Python can then import every module.
pyo3_modules = for name in $(PYO3_MODULES); do ln -sf lib$$name.so $(1)/$$name.so; done

test-pyo3 pyo3-release: export PYO3_PYTHON = $(PYTHON)
test-pyo3 pyo3-release: export PYO3_BUILD_EXTENSION_MODULE = 1

test-pyo3: $(TOOLS)
	cargo fmt --manifest-path interop/pyo3/Cargo.toml $(PYO3_MODULES:%=--package %) --check
	cargo clippy $(PYO3_OPTIONS) -- -D warnings
	cargo build $(PYO3_OPTIONS)
	$(call pyo3_modules,$(PYO3_BUILD)/debug)
	PYTHONPATH=$(PYO3_BUILD)/debug:benches $(PYTHON) -m pytest interop/pyo3 $(PYTEST_ARGS)

pyo3-release: $(TOOLS)
	cargo build $(PYO3_OPTIONS) --release
	$(call pyo3_modules,$(PYO3_BUILD)/release)

bench-pyo3: pyo3-release
	PYTHONPATH=$(PYO3_BUILD)/release:benches $(PYTHON) interop/pyo3/overhead.py
