# SPDX-License-Identifier: GPL-2.0

KDIR ?= /lib/modules/$(shell uname -r)/build
export KDIR

.PHONY: module run test stress lint kunit bench host clean help

module: ## build/module/mana_rdma.ko, for the running kernel or for KDIR
	@scripts/check-kdir "$$KDIR"
	$(MAKE) -C "$$KDIR" M="$$PWD" MO="$$PWD/build/module" modules
	@echo "The module is build/module/mana_rdma.ko"

run: host ## RDMA traffic between two VMs
	@scripts/demo

test: host ## lints, host tests, KUnit and VM tests
	@scripts/check lint cargo vm

stress: host ## the slow pairings, fault sweeps and runs on the debug kernel
	@scripts/pytest -m stress

lint: host ## the lints alone
	@scripts/check lint

kunit: host ## the KUnit suites alone, as KTAP
	@scripts/kunit

bench: host ## both drivers side by side
	@scripts/bench

host:
	@scripts/prepare-host

clean: ## removes build/, and keeps the cache of the root and the kernels
	rm -rf build

help:
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile
