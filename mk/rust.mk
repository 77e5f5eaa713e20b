# test-features    each feature builds alone, and the API's documentation has no warnings
# test-native-sim  the adapters and the C library, on the simulated CUDA driver

.PHONY: test-features test-native-sim
test: test-features $(call if_installed,$(CXX) pkg-config,test-native-sim)

FEATURES := cuda python extension capi ndarray dlpark serde cudarc

test-features: export PYO3_PYTHON = $(PYTHON)
test-features: $(TOOLS)
	for feature in "" $(FEATURES); do \
		cargo clippy --locked --no-default-features --features "$$feature" -- -D warnings || exit; \
	done
	cargo check --locked --features 'cudarc-unpinned,cudarc?/cuda-13000,cudarc?/dynamic-loading'
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps --all-features

ON_SIMULATOR = LD_LIBRARY_PATH=$(dir $(SIMULATOR)) DLBRIDGE_SIMULATOR_VERDICT=1

# cudarc looks for the driver under its other name first.
test-native-sim: $(SIMULATOR) c-library $(TOOLS)
	ln -sf libcuda.so.1 $(dir $(SIMULATOR))libcuda.so
	@echo "CUDA driver: SIMULATED"
	$(ON_SIMULATOR) cargo test --locked --features "$(TEST_FEATURES)" --test adapters
	$(ON_SIMULATOR) CARGO_TARGET_DIR=$(CARGO_TARGET_DIR) $(PYTHON) -m pytest interop/c -k on_streams
