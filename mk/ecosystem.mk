.PHONY: test-ecosystem
MORE_SUITES += test-ecosystem

ECOSYSTEM := --manifest-path interop/ecosystem/Cargo.toml
ECOSYSTEM_BUILD := $(ECOSYSTEM) --locked --target-dir $(CARGO_TARGET_DIR)/ecosystem

test-ecosystem: ## The blocks of docs/rust.md on safetensors, arrow-rs, image and candle
	cargo fmt $(ECOSYSTEM) --check
	cargo clippy $(ECOSYSTEM_BUILD) --all-targets -- -D warnings
	cargo test $(ECOSYSTEM_BUILD)
