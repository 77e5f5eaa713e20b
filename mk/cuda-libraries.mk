.PHONY: test-cuda-libraries
MORE_SUITES += $(call if_installed,$(CXX),test-cuda-libraries)

CUDA_LIBRARIES := $(abspath $(VENVS))/cuda-libraries

# Apart from the main environment, where torch has another version of the bindings.
$(CUDA_LIBRARIES)/.requirements: interop/cuda/libraries.txt | $(TOOLS)
	rm -rf $(@D)
	$(PYTHON) $(PIP_INSTALL) --no-deps --target $(@D) --requirement $<
	touch $@

# numba-cuda takes the place of numba.cuda through a .pth file, which PYTHONPATH does not run, so
# its hook is loaded as a plugin. The import comes first so that a broken package is no mere skip.
test-cuda-libraries: $(INSTALLED) $(SIMULATOR) $(CUDA_LIBRARIES)/.requirements ## Exchange with cuda-core and numba-cuda, on the simulated driver
	PYTHONPATH=$(CUDA_LIBRARIES) $(PYTHON) -c 'import cuda.core, numba_cuda'
	DLBRIDGE_SIMULATOR=$(SIMULATOR) PYTHONPATH=$(CUDA_LIBRARIES) $(PYTHON) -m pytest \
		-p _numba_cuda_redirector interop/cuda/test_cuda_core.py interop/cuda/test_numba.py $(PYTEST_ARGS)
