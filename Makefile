# `make` builds build/lathe. `make run` and `make test` also do their own set-up.
BUILD ?= build
CFLAGS ?= -O2 -g
SANITIZE ?=

VERSION := $(shell sed -n 's/.*lathe_version.*"\(.*\)".*/\1/p' src/engine/library.c)
# It changes only if programs that were linked with an older library would stop working.
ABI_VERSION := 0

# What differs between Linux and macOS. Plug-ins end in .so on both. macOS has GNU make 3.81.
TARGET := $(shell $(CC) -dumpmachine)
ON_MACOS := $(findstring -apple-,$(TARGET))$(findstring -macos,$(TARGET))
ifeq ($(ON_MACOS),)
LIBRARY_LINK := liblathe.so
LIBRARY_FILE := liblathe.so.$(ABI_VERSION)
LIBRARY_FLAGS := -Wl,-soname,$(LIBRARY_FILE)
# For a library or a plug-in: only lathe_ names show, and no name is left undefined.
EXPORT_FLAGS := -Wl,--version-script=mk/exports.map $(if $(SANITIZE),,-Wl,-z,defs)
# In a run path, the folder of the file that holds it.
OWN_FOLDER := $$ORIGIN
else
LIBRARY_LINK := liblathe.dylib
LIBRARY_FILE := liblathe.$(ABI_VERSION).dylib
LIBRARY_FLAGS := -Wl,-install_name,@rpath/$(LIBRARY_FILE) -Wl,-current_version,$(VERSION)
EXPORT_FLAGS := -Wl,-exported_symbols_list,mk/exports.list
OWN_FOLDER := @loader_path
endif

CORE_PACKAGES := json-c libpcre2-8 libutf8proc libxxhash libcrypto zlib
COMMAND_PACKAGES := libcurl libedit libmicrohttpd
package_flags = $(shell pkg-config $(1) $(2) 2>/dev/null)
# Said after a compiler error, as that may be the reason.
name_missing_packages = for package in $(CORE_PACKAGES) $(COMMAND_PACKAGES); do \
	pkg-config --exists $$package 2>/dev/null || \
	echo "pkg-config cannot find $$package: run make build-packages" >&2; done

# Warnings stop only the tests' builds, so that a newer compiler's cannot stop a user's.
ifneq ($(filter test%,$(MAKECMDGOALS)),)
export LATHE_STRICT := 1
endif
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla \
	$(if $(LATHE_STRICT),-Werror)
SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all)
# No implicit fused multiply-adds: a sum's rounding must not depend on how it was inlined.
C_FLAGS = -std=c11 -D_GNU_SOURCE -Iinclude -Isrc -pthread -fPIC -ffp-contract=off $(WARNINGS) \
	$(patsubst -I%,-isystem %,$(call package_flags,--cflags-only-I,$(CORE_PACKAGES) $(COMMAND_PACKAGES)))
CORE_LIBS = $(call package_flags,--libs,$(CORE_PACKAGES)) -pthread -lm -ldl
COMMAND_LIBS = $(call package_flags,--libs,$(COMMAND_PACKAGES)) $(CORE_LIBS)

sources_in = $(sort $(shell find $(1) -name '*.c' 2>/dev/null))
objects_of = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
LIBRARY_SOURCES := $(call sources_in,$(addprefix src/,base quant formats text plan models backends/cpu engine diagnose convert))
COMMAND_SOURCES := $(call sources_in,src/hub src/server src/cli)

.PHONY: all clean
.SECONDARY:
all: $(BUILD)/lathe $(BUILD)/$(LIBRARY_LINK)

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	@echo "  CC $<"
	@$(CC) $(C_FLAGS) $(CPPFLAGS) $(CFLAGS) $(SANITIZE_FLAGS) $(call instruction_flags,$<) \
		-MMD -MP -c $< -o $@ || { $(name_missing_packages); exit 1; }

# For the command and the tests: every name shows. mk/install.mk makes the one for other programs.
$(BUILD)/liblathe.a: $(call objects_of,$(LIBRARY_SOURCES))
	@rm -f $@
	@$(AR) rcs $@ $^

$(BUILD)/$(LIBRARY_FILE): $(call objects_of,$(LIBRARY_SOURCES)) $(wildcard mk/exports.*)
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -shared $(LIBRARY_FLAGS) $(EXPORT_FLAGS) -o $@ \
		$(filter %.o,$^) $(CORE_LIBS)

$(BUILD)/$(LIBRARY_LINK): $(BUILD)/$(LIBRARY_FILE)
	@ln -sf $(<F) $@

$(BUILD)/lathe: $(call objects_of,$(COMMAND_SOURCES)) $(BUILD)/liblathe.a
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -o $@ $^ $(COMMAND_LIBS)

clean:
	rm -rf $(BUILD)

# A kernel file's name ends with the instruction set that it is compiled for.
ARCHITECTURE := $(firstword $(subst -, ,$(TARGET)))
ifeq ($(ARCHITECTURE),x86_64)
FLAGS_avx2 := -mavx2 -mfma -mf16c
FLAGS_avxvnni := $(FLAGS_avx2) -mavxvnni
FLAGS_avx512 := $(FLAGS_avx2) -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni
else ifneq ($(filter aarch64 arm64,$(ARCHITECTURE)),)
FLAGS_neon := -march=armv8.2-a+dotprod
FLAGS_i8mm := $(FLAGS_neon)+i8mm
endif
instruction_flags = $(FLAGS_$(lastword $(subst _, ,$(basename $(notdir $(1))))))

# The CPU back end leans on the compiler to unroll and vectorise its short loops.
$(BUILD)/obj/src/backends/cpu/%.o: override CFLAGS += $(if $(SANITIZE),,-O3)

# Tracking variables through them would double the kernels' compile time.
KERNEL_DEBUG := $(if $(filter -g,$(CFLAGS)),-g1)
$(BUILD)/obj/src/backends/cpu/kernels/%.o: override CFLAGS += $(KERNEL_DEBUG)

# Where clang-tidy leaves a mark for each file that passed.
TIDY := $(BUILD)/tidy$(if $(LATHE_TEST_FULL),-full)

# Sorted, as make 3.82 to 4.2 does not, and some use the variables of earlier ones.
include $(sort $(wildcard mk/*.mk))
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
