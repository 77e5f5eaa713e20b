.PHONY: test-platforms test-aarch64
MORE_SUITES += $(call if_installed,micromamba aarch64-linux-gnu-gcc qemu-aarch64,test-aarch64)
MORE_SUITES += $(call if_installed,micromamba,test-platforms)

CROSS_VERSION := 1.94.0
ARM := aarch64-unknown-linux-gnu
UNRUN_TARGETS := aarch64-apple-darwin x86_64-pc-windows-msvc

# A toolchain from conda-forge, which unlike rustup's needs no change to the user's own.
$(CROSS_TOOLS): mk/platforms.mk
	micromamba $(if $(wildcard $(CROSS_RUST)/conda-meta),install,create) --quiet --yes \
		--prefix $(CROSS_RUST) --override-channels --channel conda-forge \
		$(addsuffix =$(CROSS_VERSION),rust $(addprefix rust-std-,$(ARM) $(UNRUN_TARGETS)))
	touch $@

WITH_CROSS_RUST = PATH="$(CROSS_RUST)/bin:$$PATH" CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=gcc

CROSS_CLIPPY = $(WITH_CROSS_RUST) PYO3_CROSS_PYTHON_VERSION=3.12 cargo clippy --locked \
	$(UNRUN_TARGETS:%=--target %) --target-dir $(BUILD)/platforms

# Code can be dead with the default features that is not with all of them.
test-platforms: $(CROSS_TOOLS) ## Everything compiles without warnings for macOS and Windows
	$(CROSS_CLIPPY) --all-targets --all-features -- -D warnings
	$(CROSS_CLIPPY) -- -D warnings

ON_ARM = $(WITH_CROSS_RUST) CARGO_TARGET_DIR=$(BUILD)/cross CARGO_PROFILE_TEST_DEBUG=line-tables-only \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"

# The test that forks runs alone, so that the emulator has no other test's threads to copy.
test-aarch64: $(CROSS_TOOLS) ## The Rust tests on the NEON kernels, under qemu
	$(ON_ARM) cargo clippy --locked --target $(ARM) -- -D warnings
	@echo "Processor: EMULATED. The test of four billion elements is too slow there, and SKIPPED"
	$(ON_ARM) cargo test --locked --target $(ARM) --tests -- \
		--skip more_than_four_billion --skip in_a_forked_child
	$(ON_ARM) cargo test --locked --target $(ARM) --test api in_a_forked_child
