.PHONY: test-install
test-all: test-install
ifeq ($(CI),true)
test: test-install
endif

test-install: $(TOOLS)
	$(PYTHON) -m pytest interop/install
