# SPDX-License-Identifier: GPL-2.0 OR MIT
# Builds the provider for one version of rdma-core. Run it from the top of the checkout.

# The unpacked source of that rdma-core, which alone has the headers of the provider interface.
RDMA_CORE ?= $(error RDMA_CORE must name the source of rdma-core)
OUTPUT ?= build/provider
RUSTC ?= rustc
BINDGEN ?= bindgen
RUSTFLAGS ?= -Copt-level=3 -Ccodegen-units=1 -Clto=fat -Cdebuginfo=1
LIBIBVERBS ?= -l:libibverbs.so.1

setting = $(shell sed -n 's/^set.$1 "\([0-9]*\).*/\1/p' $(RDMA_CORE)/CMakeLists.txt)
interface := $(call setting,IBVERBS_PABI_VERSION)
version := $(call setting,PACKAGE_VERSION)

# Another rdma-core gets another directory, and so everything is built again.
config := $(OUTPUT)/include-$(version)/config.h
includes := -D_GNU_SOURCE $(addprefix -isystem,$(dir $(config)) $(RDMA_CORE) $(RDMA_CORE)/kernel-headers)
compile := $(RUSTC) --edition 2021 -Cpanic=abort -L$(OUTPUT) $(RUSTFLAGS)
sources = $(shell find $1 -name '*.rs')

.DELETE_ON_ERROR:

$(OUTPUT)/libmana-rdmav$(interface).so: $(call sources,provider/src) \
		$(addprefix $(OUTPUT)/,bindings.rs helpers.o libmana_hw.rlib)
	rm -f $(OUTPUT)/*.so
	BINDINGS="$$(realpath $(OUTPUT))/bindings.rs" RDMA_CORE_VERSION=$(version) $(compile) \
		--crate-type cdylib --crate-name mana_provider --extern mana_hw --extern wire -o $@ \
		$(addprefix -Clink-arg=,$(OUTPUT)/helpers.o $(LIBIBVERBS) -Wl,-z,defs) provider/src/lib.rs

$(OUTPUT)/libmana_hw.rlib: $(call sources,rust/hw/src) $(OUTPUT)/libwire.rlib
	$(compile) --crate-type rlib --crate-name mana_hw --extern wire -o $@ rust/hw/src/lib.rs

$(OUTPUT)/libwire.rlib: rust/wire/lib.rs $(config)
	$(compile) --crate-type rlib --crate-name wire -o $@ $<

$(OUTPUT)/helpers.o: provider/src/shim/helpers.c provider/src/shim/helpers.h $(config)
	$(CC) -O2 -g -Wall -fPIC $(CFLAGS) $(includes) -c -o $@ $<

$(OUTPUT)/bindings.rs: provider/src/shim/helpers.h $(config)
	$(BINDGEN) $< -o $@ --formatter none --with-derive-default --no-derive-debug --no-layout-tests --no-doc-comments \
		--no-prepend-enum-name --allowlist-type 'ibv_.*|verbs_.*|rdma_driver_id' \
		--allowlist-function '_?(ibv|verbs|provider)_.*|dl(addr|open)|m(un)?map|poll|free' \
		--allowlist-function 'clock_gettime|__errno_location|sigfillset|pthread_sigmask' \
		--allowlist-var '(IBV|VERBS|PROT|MAP|POLL|RTLD|CLOCK|SIG_).*|E[A-Z]+' -- $(includes)

# These are the few files of rdma-core's own build that its headers need.
$(config): provider/Makefile
	rm -rf $(OUTPUT)/include-*
	mkdir -p $(@D)/infiniband $(@D)/kernel-abi
	cp $(RDMA_CORE)/libibverbs/*.h $(RDMA_CORE)/kernel-headers/rdma/ib_user_ioctl_verbs.h $(@D)/infiniband
	python3 $(RDMA_CORE)/buildlib/make_abi_structs.py \
		$(RDMA_CORE)/kernel-headers/rdma/ib_user_verbs.h $(@D)/kernel-abi/ib_user_verbs.h
	echo '#define IBVERBS_PABI_VERSION $(interface)' >$@
