# test-gradients  wrap between TensorFlow, torch and JAX, with two environments in one process

.PHONY: test-gradients
test-all: test-gradients
ifeq ($(CI),true)
test: test-gradients
endif

ifeq ($(VERSION_main),$(VERSION_tensorflow))
test-gradients: $(INSTALLED) $(VENVS)/tensorflow/.dlbridge
	PYTHONPATH=$(VENVS)/tensorflow/lib/python$(VERSION_main)/site-packages $(PYTHON) -m pytest \
		interop/python/test_wrap.py --environment=tensorflow $(PYTEST_ARGS)
else
test-gradients:
	@echo "SKIPPED $@, which needs the main and tensorflow environments on one version of Python"
	@test "$(CI)" != true
endif
