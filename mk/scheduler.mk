SEEDS ?= 0 2000

.PHONY: simulate

simulate: $(VENV)/.test
	$(BIN)/python -m tests.scheduler.simulator $(SEEDS)
