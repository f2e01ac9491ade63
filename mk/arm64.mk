# Cross-compiles the conformance suite for ARM64; tools/run_tests.py runs it under qemu-user.
ARM64_CC := aarch64-linux-gnu-gcc
# Relative, as the checkout's own path may have spaces. The tests run from there too.
ARM64_ROOT := .tools/arm64
ARM64_LIBS := $(ARM64_ROOT)/usr/lib/aarch64-linux-gnu
ARM64_TESTS := test_backends test_cpu_extremes
# These tests need only the following, and so none of the other libraries.
SUITE_SOURCES := $(wildcard tests/unit/backends/backend_*.c) src/diagnose/rounding.c \
	$(filter-out %/json.c %/sized_struct.c,$(call sources_in,$(addprefix src/,base quant plan backends/cpu)))

$(BUILD)/emulated/%: $(BUILD)/obj/tests/unit/backends/%.o $(call objects_of,$(SUITE_SOURCES))
	@mkdir -p $(@D)
	@$(CC) -o $@ $^ -L$(ARM64_LIBS) -Wl,-rpath,$(ARM64_LIBS) -lcmocka -l:libutf8proc.a -pthread -lm

# Skipped without the compiler, and away from Debian, whose sources hold every architecture.
.PHONY: test-build-arm64
test-build-arm64:
	@command -v $(ARM64_CC) >/dev/null && grep -qx ID=debian /etc/os-release || exit 0; \
	{ [ -e $(ARM64_ROOT)/installed ] || tools/install-arm64-libraries.sh $(ARM64_ROOT); } && \
	$(MAKE) BUILD=$(BUILD)-arm64 CC='$(ARM64_CC) -isystem $(ARM64_ROOT)/usr/include' CFLAGS=-O2 \
		CORE_PACKAGES= COMMAND_PACKAGES= $(ARM64_TESTS:%=$(BUILD)-arm64/emulated/%)

# On another processor, clang-tidy would see the ARM64 kernels as an empty file.
ifneq ($(shell command -v $(ARM64_CC) 2>/dev/null),)
ARM64_CHECKED := $(TIDY)/src/backends/cpu/kernels/arm_i8mm.c.passed
$(ARM64_CHECKED): TIDY_FLAGS := --target=aarch64-linux-gnu -march=armv8.2-a+dotprod+i8mm
$(ARM64_CHECKED): package_flags :=
endif
