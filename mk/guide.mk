.PHONY: test-guide
MORE_SUITES += $(call if_installed,$(CXX),test-guide)

test-guide: $(TOOLS) ## Follows docs/first-kernel.md from an empty folder to two installed wheels
	CARGO_TARGET_DIR=$(CARGO_TARGET_DIR) $(PYTHON) -m pytest interop/guide $(PYTEST_ARGS)
