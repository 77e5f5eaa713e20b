.PHONY: bench-processes
bench: bench-processes

bench-processes: $(INSTALLED)
	$(PYTHON) benches/processes.py
