PERF_ANALYZER := .cache/perf-analyzer

.PHONY: manage-tools test-manage

# Triton's load generator, and the wheel that has the two libraries that it links against.
$(PERF_ANALYZER)/bin/perf_analyzer:
	$(PYTHON) -m venv $(PERF_ANALYZER)
	$(PERF_ANALYZER)/bin/pip install --quiet --no-deps tritonclient==2.51.0 nvidia-pytriton==0.7.0

manage-tools: $(PERF_ANALYZER)/bin/perf_analyzer $(VENV)/.browser

# Needs `chromium` on the PATH, or its path in $CHROMIUM.
test-manage: $(VENV)/.test manage-tools
	$(BIN)/python -m pytest -q -m integration tests/orchestrator/manage
