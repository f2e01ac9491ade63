# Each test_*.c under tests/unit/ is one cmocka program; the other files are shared helpers.
UNIT_SOURCES := $(sort $(wildcard tests/unit/test_*.c tests/unit/*/test_*.c))
UNIT_HELPERS := $(filter-out $(UNIT_SOURCES),$(call sources_in,tests/unit))
programs_of = $(addprefix $(BUILD)/tests/,$(basename $(notdir $(1))))
unit_object = $(call objects_of,$(filter %/$(1).c,$(UNIT_SOURCES)))

$(BUILD)/obj/tests/unit/%.o $(TIDY)/tests/unit/%.passed: C_FLAGS += -Itests/unit
$(BUILD)/obj/tests/%.o: C_FLAGS += $(call package_flags,--cflags,cmocka)

$(BUILD)/tests/helpers.a: $(call objects_of,$(UNIT_HELPERS))
	@mkdir -p $(@D)
	@rm -f $@
	@$(AR) rcs $@ $^

.SECONDEXPANSION:
$(BUILD)/tests/test_%: $$(call unit_object,test_$$*) $(BUILD)/tests/helpers.a $(BUILD)/liblathe.a
	$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -o $@ $^ $(call package_flags,--libs,cmocka) $(CORE_LIBS)

# The library with every symbol showing, so that Python can drive grammars directly.
$(BUILD)/tests/libinternal.so: $(call objects_of,$(LIBRARY_SOURCES))
	@mkdir -p $(@D)
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -shared $(if $(ON_MACOS),,-Xlinker -Bsymbolic) \
		-o $@ $^ $(CORE_LIBS)

# The back end that the server's tests load in place of CUDA's, to give a model its lines.
$(BUILD)/liblathe-scripted.so: $(BUILD)/obj/tests/scripted/scripted_backend.o $(BUILD)/liblathe.a
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -shared -o $@ $^ $(CORE_LIBS)

UNIT_PROGRAMS := $(call programs_of,$(UNIT_SOURCES))
# Those that run several threads are also built under ThreadSanitizer.
THREADED_UNIT_PROGRAMS = $(call programs_of,$(shell \
	grep -lE '^.include .(engine|diagnose|pthread|base/thread_pool)' $(UNIT_SOURCES)))

CLANG_FORMAT ?= $(shell command -v clang-format-14 || echo clang-format)
CLANG_TIDY ?= $(shell command -v clang-tidy-14 || echo clang-tidy)
files_named = $(sort $(foreach pattern,$(1),$(shell \
	find $(wildcard include src tests examples bench tools) -name '$(pattern)')))
C_SOURCES := $(call files_named,*.c)
C_HEADERS := $(call files_named,*.h)
FORMATTED_FILES = $(call files_named,*.c *.h *.cu *.cuh *.cpp)
TYPED_PYTHON_FILES = $(filter-out tests/%,$(call files_named,*.py))

.PHONY: test test-full lint format cuda-shim test-programs test-build test-build-asan test-build-tsan \
	check-clang-format check-clang-tidy check-ruff check-ruff-format check-mypy check-layers

# uv installs no bytecode, and container images often forbid caching it. Each stage would then
# compile its imports afresh, which takes longer than most stages' tests.
unexport PYTHONDONTWRITEBYTECODE

# With no GPU to run them on, compiling the kernels for every card would be a quarter of the time.
ifeq ($(origin CUDA_ARCH)$(wildcard /dev/nvidiactl /dev/dxg),file)
test: export CUDA_ARCH := 90
endif

# Downloads and builds overlap. tools/run_tests.py then runs every check and counts the results.
# -o, as make would come back to a goal that waits for test-packages only after starting all others.
test test-full: %: %-packages
	@$(MAKE) $(IN_PARALLEL) --silent -o test-packages python-packages$(@:test%=%) go-oracle \
		test-build llama-cpp test-build-asan test-build-tsan test-build-arm64 test-build-mlx
	@BUILD='$(BUILD)' $(PYTHON_BIN)/python tools/run_tests.py --jobs $(JOBS) $(if $(filter test-full,$@),--full)

lint: python-packages
	@$(PYTHON_BIN)/python tools/run_tests.py --jobs $(JOBS) --lint-only

format: python-packages
	$(CLANG_FORMAT) -i $(FORMATTED_FILES)
	$(PYTHON_BIN)/ruff check --fix-only --quiet
	$(PYTHON_BIN)/ruff format

test-programs: all cuda-shim $(BUILD)/tests/libinternal.so $(BUILD)/liblathe-scripted.so \
	$(if $(filter thread,$(SANITIZE)),$(THREADED_UNIT_PROGRAMS),$(UNIT_PROGRAMS))

test-build: test-programs
test-build-asan:
	@$(MAKE) BUILD=$(BUILD)-asan SANITIZE=address,undefined CFLAGS='-O1 -g1' test-programs
test-build-tsan:
	@$(MAKE) BUILD=$(BUILD)-tsan SANITIZE=thread CFLAGS='-O1 -g1' test-programs

check-clang-format:
	@$(CLANG_FORMAT) --dry-run --Werror $(FORMATTED_FILES)

# The path analyser takes nine tenths of clang-tidy's time, so only the long form lets it go as deep
# as it would, or through the tests.
TIDY_DEPTH := $(if $(LATHE_TEST_FULL),,-Xclang -analyzer-config -Xclang max-nodes=25000)
$(TIDY)/tests/%.passed: TIDY_SKIPPED := $(if $(LATHE_TEST_FULL),,'--checks=-clang-analyzer-*')
check-clang-tidy: $(C_SOURCES:%=$(TIDY)/%.passed)
$(TIDY)/%.passed: % $(C_HEADERS) .clang-tidy
	@mkdir -p $(@D)
	@$(CLANG_TIDY) --quiet $(TIDY_SKIPPED) $< -- $(C_FLAGS) $(call instruction_flags,$<) $(TIDY_FLAGS) \
		$(TIDY_DEPTH) -Werror -fno-caret-diagnostics
	@touch $@

$(TIDY)/bench/limits.c.passed: TIDY_FLAGS := $(FLAGS_avx2)

check-ruff:
	@$(PYTHON_BIN)/ruff check
check-ruff-format:
	@$(PYTHON_BIN)/ruff format --check
check-mypy:
	@$(PYTHON_BIN)/mypy $(TYPED_PYTHON_FILES)
check-layers:
	@$(PYTHON_BIN)/python tools/check_layers.py
