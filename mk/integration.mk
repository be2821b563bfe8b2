KUBERNETES := .cache/kubernetes

.PHONY: test-integration integration-services

test-integration: $(VENV)/.test $(VENV)/.integration integration-services
	$(BIN)/python -m pytest -q -m integration tests/integration

integration-services: $(KUBERNETES)/.complete
	mk/install-services.sh

$(KUBERNETES)/.complete:
	@command -v micromamba >/dev/null || { \
	    echo "The Kubernetes API server comes from conda-forge: put micromamba on the PATH." >&2; exit 1; }
	rm -rf $(KUBERNETES)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(KUBERNETES)" \
	    --override-channels --channel conda-forge kubernetes-server etcd
	touch $@
