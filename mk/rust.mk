.PHONY: test-rust test-features test-native-sim bench-rust
MORE_SUITES += test-features $(call if_installed,$(CXX) pkg-config,test-native-sim)

test-rust: ## The Rust tests, also on the portable and the AVX2 kernels
	$(CARGO_TEST)
	DLBRIDGE_SIMD=portable $(CARGO_TEST) --tests
	DLBRIDGE_SIMD=avx2 $(CARGO_TEST) --lib --test api

FEATURES := cuda python extension capi ndarray dlpark serde cudarc

test-features: export PYO3_PYTHON = $(PYTHON)
test-features: $(TOOLS) ## Each feature builds alone, and the API's documentation has no warnings
	for feature in "" $(FEATURES); do \
		cargo clippy --locked --target-dir $(LINT_BUILD) --no-default-features --features "$$feature" \
			-- -D warnings || exit; \
	done
	cargo check --locked --target-dir $(LINT_BUILD) \
		--features 'cudarc-unpinned,cudarc?/cuda-13000,cudarc?/dynamic-loading'
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --target-dir $(LINT_BUILD) --no-deps --all-features

ON_SIMULATOR = LD_LIBRARY_PATH=$(dir $(SIMULATOR)) DLBRIDGE_SIMULATOR_VERDICT=1

# cudarc looks for the driver under its other name first.
test-native-sim: $(SIMULATOR) c-library $(TOOLS) ## The Rust adapters and the C library, on the simulated driver
	ln -sf libcuda.so.1 $(dir $(SIMULATOR))libcuda.so
	@echo "CUDA driver: SIMULATED"
	$(ON_SIMULATOR) $(CARGO_TEST) --test adapters
	$(ON_SIMULATOR) CARGO_TARGET_DIR=$(CARGO_TARGET_DIR) $(PYTHON) -m pytest interop/c -k on_streams

bench-rust: ## Views and copies in Rust, beside other crates
	cargo bench --locked
