# SPDX-License-Identifier: GPL-2.0
# The Makefile of a copy of the kernel's headers, which prepare-kdir puts beside their source.

ifndef sub_make_done
KBUILD_OUTPUT := $(CURDIR)
endif
include $(abspath ../source/Makefile)

# The last step of `make prepare`. The headers hold what the others make, and leaving Kconfig out
# keeps this machine's tools from changing the configuration, and with it the layout of a struct.
.PHONY: rust-metadata
rust-metadata:
ifdef CONFIG_X86
	$(Q)$(MAKE) -f $(srctree)/scripts/Makefile.build obj=scripts scripts/target.json
endif
	$(Q)$(MAKE) -f $(srctree)/scripts/Makefile.build obj=rust
