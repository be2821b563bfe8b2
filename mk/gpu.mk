# Which CUDA to install: 13, unless the driver is older or the GPU is one that 13 has dropped.
# `make gpu-check CUDA=12` overrules it.
DRIVER_CUDA = $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9]*\).*/\1/p' | head -n 1)
OLD_GPUS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | awk '$$1 + 0 && $$1 < 7.5')
CUDA = $(if $(filter 12,$(DRIVER_CUDA))$(OLD_GPUS),12,13)

.PHONY: gpu-check

# It has an environment of its own, since two builds of CuPy cannot share one.
gpu-check:
	@test -n "$(DRIVER_CUDA)" || { echo "The GPU check failed: nvidia-smi finds no GPU here." >&2; exit 1; }
	@test "$(DRIVER_CUDA)" -ge 12 || { echo "The GPU check failed: it needs a driver for CUDA 12 or later." >&2; exit 1; }
	$(PYTHON) -m venv .venv-cuda$(CUDA)
	.venv-cuda$(CUDA)/bin/python -m pip install --editable ".[demo,cuda$(CUDA)]" "cupy-cuda$(CUDA)x[ctk]"
	.venv-cuda$(CUDA)/bin/python -m bench.gpu_check
