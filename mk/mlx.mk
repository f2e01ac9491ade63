# The MLX plug-in, built when MLX is found. See docs/metal.md.
MLX_VERSION := 0.32.5
# The folder with MLX's include/ and lib/: the one that mlx-package fetched, or else the tests'.
MLX_FETCHED := .tools/mlx-$(MLX_VERSION)
MLX_HOME ?= $(patsubst %/include,%,$(firstword $(wildcard $(MLX_FETCHED)/mlx/include \
	.tools/venv/lib/python*/site-packages/mlx/include)))
MLX_PLUGIN := $(BUILD)/liblathe-mlx.so
MLX_WRAPPER := $(BUILD)/obj/src/backends/mlx/library.o
MLX_SUPPORT := $(BUILD)/obj/mlx-support.a
# What `make install` puts beside the plug-in. On Linux, libmlx stays with its own libraries.
MLX_RUNTIME_FILES := $(if $(MLX_HOME),$(wildcard $(MLX_HOME)/lib/*.dylib $(MLX_HOME)/lib/*.metallib))
ON_APPLE_SILICON := $(if $(ON_MACOS),$(filter aarch64 arm64,$(ARCHITECTURE)))

.PHONY: mlx mlx-package test-build-mlx metal-check
ifeq ($(MLX_HOME),)
mlx:
	@echo "MLX was not found: run make mlx-package, or set MLX_HOME" >&2; exit 1
else
mlx: $(MLX_PLUGIN)
all: $(if $(SANITIZE),,mlx)
endif

# The wheel holds only headers and the library, so any Python's pip will do.
mlx-package: $(if $(MLX_HOME),,$(MLX_FETCHED))
$(MLX_FETCHED):
	@echo "Installing MLX $(MLX_VERSION) into $@." >&2
	@rm -rf $@.partial
	@python3 -m venv $@.partial/pip
	@$@.partial/pip/bin/pip install --quiet --disable-pip-version-check --ignore-requires-python \
		--no-deps --only-binary :all: --target $@.partial/package \
		mlx-$(if $(ON_MACOS),metal,cpu)==$(MLX_VERSION) >&2
	@mv $@.partial/package $@
	@rm -rf $@.partial

ifneq ($(ON_APPLE_SILICON),)
.PHONY: mlx-if-possible
run: mlx-if-possible
mlx-if-possible: build-packages
	@$(MAKE) --silent mlx-package || echo "MLX needs macOS 14 or later. Using the CPU." >&2
endif

# It only passes calls on, so more optimisation would just cost build time.
$(MLX_WRAPPER): src/backends/mlx/library.cpp mk/mlx.mk
	@mkdir -p $(@D)
	@echo "  CXX $<"
	@$(CXX) -std=c++20 -O1 -DNDEBUG -fPIC -Wall -Wextra -Iinclude -Isrc \
		-isystem '$(MLX_HOME)/include' $(SANITIZE_FLAGS) -MMD -MP -c $< -o $@

# Repacking is most of the work of loading a model, and leans on the compiler to vectorise it.
$(BUILD)/obj/src/backends/mlx/repack.o: override CFLAGS += $(if $(SANITIZE),,-O3)

# The linker takes only the objects that the plug-in uses.
$(MLX_SUPPORT): $(call objects_of,$(call sources_in,src/base src/quant src/plan))
	@rm -f $@
	@$(AR) rcs $@ $^

# An installed plug-in has libmlx beside it.
$(MLX_PLUGIN): $(call objects_of,$(wildcard src/backends/mlx/*.c)) $(MLX_WRAPPER) $(MLX_SUPPORT)
	@$(CXX) $(LDFLAGS) $(SANITIZE_FLAGS) -shared $(EXPORT_FLAGS) -o $@ $^ -L'$(MLX_HOME)/lib' -lmlx \
		-Wl,-rpath,'$(OWN_FOLDER)' -Wl,-rpath,"$$(cd '$(MLX_HOME)/lib' && pwd)" \
		$(call package_flags,--libs,libutf8proc) -pthread -lm

# A second make, because the first may have just installed MLX.
test-build-mlx: python-packages test-build
	@$(MAKE) mlx

# The one command for a Mac's owner. The names travel in the environment, as for `run`.
metal-check: export LATHE_CHECK_MODEL = $(value MODEL)
metal-check: test-packages mlx-package
	@$(MAKE) $(IN_PARALLEL) --silent all mlx $(BUILD)/tests/test_backends
	@python3 bench/check_metal.py --build '$(BUILD)' $(CHECK_FLAGS) -- "$$LATHE_CHECK_MODEL" \
		$(if $(GGUF),"$$GGUF")
