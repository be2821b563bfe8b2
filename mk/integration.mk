KUBERNETES := .cache/kubernetes
PERF_ANALYZER := .cache/perf-analyzer

.PHONY: test-integration integration-tools debian-packages

# The tests mostly wait. Each provider's go to one process, which starts its services once.
test-integration: ## Test against Slurm, sshd, Kubernetes, moto and Chromium, as root on Debian
	@$(MAKE) --no-print-directory --jobs integration-tools
	$(BIN)/python -m pytest -q -m integration -n 4 --dist loadgroup

integration-tools: debian-packages $(VENV)/.integration $(KUBERNETES)/.done $(PERF_ANALYZER)/.done

debian-packages:
	@mk/install-debian.sh

# Two runs of pip must not share an environment at once.
$(VENV)/.integration: | $(VENV)/.test

$(KUBERNETES)/.done:
	@command -v micromamba >/dev/null || { \
	    echo "The Kubernetes API server comes from conda-forge: put micromamba on the PATH." >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(abspath $(@D))" \
	    --override-channels --channel conda-forge kubernetes-server etcd
	@touch $@

# Triton's load generator, and the wheel that has the two libraries that it links against.
$(PERF_ANALYZER)/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-deps tritonclient==2.51.0 nvidia-pytriton==0.7.0
	@touch $@
