# SPDX-License-Identifier: GPL-2.0

obj-m := mana_rdma.o

bindings := rust/bindings/lib.o
compat := rust/compat/lib.o
hw := rust/hw/src/lib.o
rdma := rust/rdma/lib.o
gdma := rust/gdma/lib.o
driver := src/lib.o

mana_rdma-y := $(driver) $(gdma) $(rdma) $(hw) $(compat) $(bindings)
mana_rdma-y += $(addprefix rust/bindings/,helpers.o bus_master.o port_counters.o)
mana_rdma-y += rust/compat/helpers.o rust/compat/mana_fields.o

# MANA_RDMA_KUNIT=1 links the KUnit suites in as one more crate, with the fixture that they need.
suites := kunit/lib.o
ifeq ($(MANA_RDMA_KUNIT),1)
mana_rdma-y += $(suites)
endif

ccflags-y := -I$(src)/include

version := $(shell sed -n 's/^PACKAGE_VERSION=//p' $(src)/dkms.conf)
CFLAGS_rust/bindings/helpers.o := -DMANA_RDMA_VERSION='$(version)'

# $(call crate,OBJECT,NAME,OBJECTS OF ITS DEPENDENCIES)
define crate
name-$(1) := $(2)
RUSTFLAGS_$(1) = --crate-name $(2) --emit=metadata=$(obj)/lib$(2).rmeta -L $(obj) \
	$$(foreach object,$(3),--extern $$(name-$$(object)))
$(obj)/$(1): $(addprefix $(obj)/,$(3))
clean-files += lib$(2).rmeta
endef

$(eval $(call crate,$(bindings),rdma_bindings,))
$(eval $(call crate,$(compat),compat,$(bindings)))
$(eval $(call crate,$(hw),mana_hw,))
$(eval $(call crate,$(rdma),rdma,$(bindings) $(compat)))
$(eval $(call crate,$(gdma),gdma,$(bindings) $(compat) $(hw) $(rdma)))
$(eval $(call crate,$(driver),mana_rdma,$(compat) $(hw) $(rdma) $(gdma)))
$(eval $(call crate,$(suites),mana_rdma_kunit,$(bindings) $(hw) $(rdma) $(gdma) $(driver)))

ifeq ($(MANA_RDMA_KUNIT),1)
RUSTFLAGS_$(gdma) += --cfg MANA_RDMA_KUNIT
ccflags-y += -DMANA_RDMA_KUNIT
endif

# Kbuild has no bindgen rule for external modules. libclang needs only the flags that decide what
# the headers declare and how structs are laid out, and would refuse some of GCC's others.
bindgen-cflags = $(filter -Wp% -nostdinc -I% -D% -std=% -fms-% -funsigned-char -fshort-wchar, \
	$(c_flags)) $(foreach header,compiler-version kconfig compiler_types, \
	-include $(srctree)/include/linux/$(header).h) \
	--target=$(if $(CONFIG_ARM64),aarch64,x86_64)-linux-gnu -w -fno-builtin -D__BINDGEN__ -DMODULE

quiet_cmd_bindgen = BINDGEN $@
      cmd_bindgen = $(BINDGEN) $< $(shell grep -Ev '^\#|^$$' $(src)/rust/bindings/parameters) \
	-o $@ -- $(bindgen-cflags)

targets += rust/bindings/generated.rs
generated := $(obj)/rust/bindings/generated.rs
$(generated): $(src)/include/bindings.h $(src)/rust/bindings/parameters FORCE
	$(call if_changed_dep,bindgen)

$(obj)/$(bindings): $(generated)
$(obj)/$(bindings): private export GENERATED_BINDINGS := $(abspath $(generated))
$(obj)/$(bindings): private rust_allowed_features := cfi_encoding

include $(src)/rust/compat/Kbuild.include

ifeq ($(MANA_RDMA_DOCS),1)
include $(src)/rust/rdma/docs/Kbuild.include
endif
