# SPDX-License-Identifier: GPL-2.0
# The guests' C programs. Run in the root, from the top of the checkout.

CFLAGS := -O2 -g -Wall -Wextra -Werror
LDLIBS := -Wl,--as-needed -libverbs -lrdmacm -lmana -lpthread
SOURCES := scripts/guest/agent.c $(wildcard tests/fixtures/programs/*.c)
HEADERS := $(wildcard tests/fixtures/programs/*.h)

vpath %.c $(dir $(SOURCES))

all: $(patsubst %.c,build/bin/%,$(notdir $(SOURCES)))

build/bin/%: %.c $(HEADERS) scripts/guest/Makefile
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -o $@ $< $(LDLIBS)
