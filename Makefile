# Each target runs the script of its name in hack/. Variables given to make reach
# the script through the environment.

TARGETS := build demo shell test conformance soak bench verify install plugin release image upstream-patch

.DEFAULT_GOAL := build
.PHONY: $(TARGETS) help

build:          ## Build kube-proxy and the add-on into _output/bin
demo:           ## Show loopback with the gate off and on [MODE=nftables|iptables|ipvs]
shell:          ## Open a shell inside a node of a throwaway cluster [MODE=...]
test:           ## Run the unit tests, the e2e suite in every mode, a real node, and a short soak
conformance:    ## Run the e2e suite on any kube-proxy [KUBE_PROXY=... ARGS=... MODE=...]
soak:           ## Send checksummed traffic through churn [SOAK_DURATION=2m]
bench:          ## Measure beside the kernel path and other proxies
verify:         ## Check formatting, lint and go.mod
install:        ## Install both binaries
plugin:         ## Install the kubectl plugin
release:        ## Pack tarballs, the kubectl plugin, the Helm chart and checksums
image:          ## Pack the add-on's image and manifest [KUBE_PROXY_BASE=... packs kube-proxy's too]
upstream-patch: ## Write the patch for Kubernetes' own tree

$(TARGETS):
	@hack/$@.sh

help:           ## List the targets
	@sed -n 's/^\([a-z-]*\):\( *\)## /  \1\2 /p' $(MAKEFILE_LIST)
