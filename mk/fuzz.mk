# Each tests/fuzz/fuzz_NAME.c is one target. `make fuzz` builds them with clang and libFuzzer.
# `make test` links the same files with tests/fuzz/driver.c, on the sanitized build that it has.
FUZZ_CC ?= $(shell command -v clang-14 || echo clang)
FUZZ_SOURCES := $(wildcard tests/fuzz/fuzz_*.c)
FUZZ_PROGRAMS := $(FUZZ_SOURCES:tests/fuzz/%.c=$(BUILD)/fuzz/%)

ifneq ($(findstring fuzzer,$(SANITIZE)),)
FUZZ_ENGINE := -fsanitize=fuzzer
$(BUILD)/obj/%.o: C_FLAGS += -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
# Unlike gcc, clang does not say so itself, and would unroll the checked kernels for many minutes.
$(BUILD)/obj/src/backends/cpu/kernels/%.o: C_FLAGS += -D__SANITIZE_ADDRESS__
# Coverage of arithmetic guides nothing, and the targets use only the plain kernels.
$(BUILD)/obj/src/backends/%.o $(BUILD)/obj/src/quant/%.o $(BUILD)/obj/tests/%.o \
	$(BUILD)/obj/src/plan/sampling.o: SANITIZE_FLAGS += -fno-sanitize=fuzzer-no-link
$(BUILD)/obj/src/backends/cpu/kernels/x86_%.o $(BUILD)/obj/src/backends/cpu/kernels/arm_%.o: \
	SANITIZE_FLAGS :=
else
FUZZ_DRIVER := $(BUILD)/obj/tests/fuzz/driver.o
endif

# in_process.c takes the place of the server's sockets.
$(BUILD)/fuzz/support.a: $(call objects_of,$(wildcard tests/fuzz/support/*.c) \
		tests/unit/byte_model.c tests/unit/fake_backend.c \
		$(filter-out src/cli/% src/server/http/exchange.c,$(COMMAND_SOURCES)))
	@mkdir -p $(@D)
	@rm -f $@
	@$(AR) rcs $@ $^

FUZZ_WRAPS := -Wl,--wrap=mapped_file_open,--wrap=mapped_file_free,--undefined=__wrap_mapped_file_open
$(BUILD)/fuzz/fuzz_request: FUZZ_WRAPS += -Wl,--wrap=lathe_model_load_files
$(BUILD)/fuzz/fuzz_%: $(BUILD)/obj/tests/fuzz/fuzz_%.o $(FUZZ_DRIVER) $(BUILD)/fuzz/support.a \
		$(BUILD)/liblathe.a
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) $(FUZZ_ENGINE) $(FUZZ_WRAPS) -o $@ $^ $(COMMAND_LIBS)

FAILING_CALLS = $(shell sed -n 's/^WRAP.\([a-z0-9_]*\),.*/\1/p' tests/fuzz/support/failures.c)
$(BUILD)/fuzz/fail_allocations: $(BUILD)/obj/tests/fuzz/fail_allocations.o \
		$(BUILD)/fuzz/support.a $(BUILD)/liblathe.a
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) $(FUZZ_WRAPS) $(FAILING_CALLS:%=-Wl,--wrap=%) -o $@ $^ \
		$(COMMAND_LIBS)

.PHONY: fuzz fuzz-programs
fuzz-programs: $(FUZZ_PROGRAMS)
fuzz:
	@$(MAKE) BUILD=$(BUILD)-fuzz CC='$(FUZZ_CC)' SANITIZE=address,undefined,fuzzer-no-link \
		CFLAGS='-O1 -g1' fuzz-programs

ifeq ($(ON_MACOS),) # its linker has no --wrap
test-programs: $(if $(findstring address,$(SANITIZE)),$(FUZZ_PROGRAMS) $(BUILD)/fuzz/fail_allocations)
endif
