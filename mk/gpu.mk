# The newest CUDA that the driver supports, which chooses the extra.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -n 1)

.PHONY: gpu-check

# It has an environment of its own, since two builds of CuPy cannot share one.
gpu-check:
	@test -n "$(CUDA)" || { echo "The GPU check failed: nvidia-smi finds no GPU here." >&2; exit 1; }
	$(PYTHON) -m venv .venv-cuda$(CUDA)
	.venv-cuda$(CUDA)/bin/python -m pip install --quiet --editable ".[demo,cuda$(CUDA)]" "cupy-cuda$(CUDA)x[ctk]"
	.venv-cuda$(CUDA)/bin/python -m bench.gpu_check
