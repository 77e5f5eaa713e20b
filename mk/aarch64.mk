# test-aarch64  the Rust tests on the NEON kernels, under qemu; part of `test` under CI=true

# A toolchain from conda-forge, which unlike rustup's needs no change to the user's own.
CROSS_RUST := $(abspath $(VENVS))/rust-cross
CROSS_VERSION := 1.94.0
ARM := aarch64-unknown-linux-gnu

.PHONY: test-aarch64
ARM_SUITE = $(call if_installed,micromamba aarch64-linux-gnu-gcc qemu-aarch64,test-aarch64)
test-all: $(ARM_SUITE)
ifeq ($(CI),true)
test: $(ARM_SUITE)
endif

$(CROSS_RUST)/lib/rustlib/$(ARM):
	micromamba create --quiet --yes --prefix $(CROSS_RUST) --channel conda-forge \
		rust=$(CROSS_VERSION) rust-std-$(ARM)=$(CROSS_VERSION)

ON_ARM = PATH=$(CROSS_RUST)/bin:$$PATH CARGO_TARGET_DIR=$(CARGO_TARGET_DIR)/cross \
	CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"

# The test that forks runs alone, so that the emulator has no other test's threads to copy.
test-aarch64: $(CROSS_RUST)/lib/rustlib/$(ARM)
	$(ON_ARM) cargo clippy --locked --target $(ARM) -- -D warnings
	@echo "Processor: EMULATED. The test of four billion elements is too slow there, and SKIPPED"
	$(ON_ARM) cargo test --locked --target $(ARM) --tests -- \
		--skip more_than_four_billion --skip in_a_forked_child
	$(ON_ARM) cargo test --locked --target $(ARM) --test api in_a_forked_child
