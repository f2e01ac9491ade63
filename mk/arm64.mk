# Cross-compiles the conformance suite for ARM64; tools/run_tests.py runs it under qemu-user.
ARM64_CC := aarch64-linux-gnu-gcc
ARM64_ROOT := $(CURDIR)/.tools/arm64
ARM64_LIBS := $(ARM64_ROOT)/usr/lib/aarch64-linux-gnu
# The suite needs only these, and so none of the other libraries.
SUITE_SOURCES := tests/unit/test_backends.c $(wildcard tests/unit/backend_*.c) src/engine/rounding.c \
	$(filter-out %/json.c,$(call sources_in,$(addprefix src/,base quant plan backends/cpu)))

$(BUILD)/conformance: $(call objects_of,$(SUITE_SOURCES))
	@$(CC) -o $@ $^ -L$(ARM64_LIBS) -Wl,-rpath,$(ARM64_LIBS) -lcmocka -l:libutf8proc.a -pthread -lm

# Without the compiler, or where the system's sources have no ARM64 packages, the run is skipped.
.PHONY: test-build-arm64
test-build-arm64:
	@command -v $(ARM64_CC) >/dev/null || exit 0; \
	[ -e $(ARM64_ROOT)/installed ] || tools/install-arm64-libraries.sh $(ARM64_ROOT) || exit 0; \
	$(MAKE) BUILD=$(BUILD)-arm64 CC='$(ARM64_CC) -isystem $(ARM64_ROOT)/usr/include' CFLAGS=-O2 \
		CORE_PACKAGES= COMMAND_PACKAGES= \
		$(BUILD)-arm64/conformance

# On another processor, clang-tidy would see the ARM64 kernels as an empty file.
ifneq ($(shell command -v $(ARM64_CC)),)
ARM64_CHECKED := $(BUILD)/tidy/src/backends/cpu/kernels/arm_i8mm.c.passed
$(ARM64_CHECKED): TIDY_FLAGS := --target=aarch64-linux-gnu -march=armv8.2-a+dotprod+i8mm
$(ARM64_CHECKED): package_flags :=
endif
