# The CUDA plug-in, built when nvcc is present, and its twin over the host shim. See docs/cuda.md.
NVCC ?= $(shell PATH="$$PATH:/usr/local/cuda/bin" command -v nvcc)
# Compute capabilities, or "native". Code for x.0 runs on every x.y; the driver compiles the PTX
# of the first, or of 90, for any other GPU. The default leaves out what this nvcc does not know.
CUDA_ARCH ?= $(filter 75 80 90 120,$(patsubst sm_%,%,$(shell $(NVCC) --list-gpu-code)))

# Only Hopper runs the code of 90a, which has wgmma.
machine_code = -gencode arch=compute_$(1),code=sm_$(1)
targets_of = $(foreach a,$(patsubst 90,90a,$(1)),$(call machine_code,$(a))) \
	$(foreach a,$(sort $(firstword $(1)) $(filter 90,$(1))),-gencode arch=compute_$(a),code=compute_$(a))
native_capabilities = $(shell $(dir $(realpath $(NVCC)))__nvcc_device_query | tr , ' ')
cuda_targets = $(call targets_of,$(if $(filter native,$(1)),$(native_capabilities),$(1)))
NVCC_COMMON_FLAGS := -std=c++17 -O2 -Iinclude -Isrc -Xcompiler -fPIC,-Wall,-Wextra -Xfatbin -compress-all
NVCC_FLAGS = $(NVCC_COMMON_FLAGS) -lineinfo $(call cuda_targets,$(CUDA_ARCH))

CUDA_KERNELS := $(wildcard src/backends/cuda/*.cu src/backends/cuda/kernels/*.cu)
CUDA_HOST_OBJECTS := $(call objects_of,$(call sources_in,src/backends/cuda))
# The linker takes only the objects that the plug-in uses.
CUDA_SUPPORT := $(BUILD)/obj/cuda-support.a
CUDA_EXPORTS := src/backends/cuda/exports.map
CUDA_LIBS = $(call package_flags,--libs,libutf8proc) -lm
LINK_CUDA = $(NVCC) -shared -cudart static -Xlinker -z,defs,--version-script=$(CUDA_EXPORTS) -o $@ \
	$(filter %.o %.a,$^) $(CUDA_LIBS)

.PHONY: cuda cuda-shim cuda-flags-changed
# macOS has no CUDA, and the shim switches stacks in a way that its compiler lacks.
cuda-shim: $(if $(ON_MACOS),,$(BUILD)/liblathe-cuda-shim.so)

$(CUDA_SUPPORT): $(call objects_of,$(call sources_in,src/base src/quant src/plan))
	@rm -f $@
	@$(AR) rcs $@ $^

ifeq ($(NVCC),)
cuda:
	@echo "nvcc was not found: install the CUDA toolkit, or set NVCC" >&2; exit 1
else
cuda: $(BUILD)/liblathe-cuda.so
# Sanitizers cannot see into a GPU, so their builds do without.
all: $(if $(SANITIZE),,cuda)
endif

# Rewritten only when the flags differ, so that a new CUDA_ARCH rebuilds the kernels.
$(BUILD)/obj/cuda-flags: cuda-flags-changed
	@mkdir -p $(@D)
	@echo '$(NVCC_FLAGS)' | cmp -s - $@ || echo '$(NVCC_FLAGS)' > $@

$(BUILD)/obj/%.cu.o: %.cu $(BUILD)/obj/cuda-flags
	@mkdir -p $(@D)
	@echo "  NVCC $<"
	@$(NVCC) $(NVCC_FLAGS) -MMD -MP -c $< -o $@ || { echo "nvcc failed: if it is too old for" \
		"lathe or for your compiler, update it, or add NVCC= to build for the CPU only" >&2; exit 1; }

$(BUILD)/liblathe-cuda.so: $(CUDA_KERNELS:%=$(BUILD)/obj/%.o) $(CUDA_HOST_OBJECTS) $(CUDA_SUPPORT) \
		$(CUDA_EXPORTS)
	@$(LINK_CUDA)

# Kernels always get the alignment check, as a GPU faults on what a CPU lets pass. The shim's own
# files switch stacks, which sanitizers cannot follow, and ThreadSanitizer cannot in kernels either.
SHIM_FLAGS := -std=c++17 -O2 -g1 -Iinclude -Isrc -Itests/cuda_shim -fPIC -fvisibility=hidden \
	-fno-strict-aliasing -Wall -Wextra -Wno-unknown-pragmas -Werror
SHIM_KERNEL_FLAGS := -O1 -fsanitize=alignment -fno-sanitize-recover=all \
	$(if $(findstring thread,$(SANITIZE)),,$(SANITIZE_FLAGS))
SHIM_OBJECTS := $(patsubst %,$(BUILD)/obj/shim/%.o,$(CUDA_KERNELS) $(wildcard tests/cuda_shim/*.cpp))

$(BUILD)/obj/shim/%.o: %
	@mkdir -p $(@D)
	@echo "  CXX $<"
	@$(CXX) $(SHIM_FLAGS) $(if $(filter %.cu,$<),$(SHIM_KERNEL_FLAGS)) -MMD -MP -x c++ -c $< -o $@

$(BUILD)/liblathe-cuda-shim.so: $(SHIM_OBJECTS) $(CUDA_HOST_OBJECTS) $(CUDA_SUPPORT) $(CUDA_EXPORTS)
	@$(CXX) $(LDFLAGS) $(SANITIZE_FLAGS) -fsanitize=alignment -shared -Wl,-z,defs \
		-Wl,--version-script=$(CUDA_EXPORTS) -o $@ $(filter %.o %.a,$^) -pthread $(CUDA_LIBS)

# The conformance suite loads the plug-ins that it finds in its build folder.
$(BUILD)/tests/test_backends: | cuda-shim $(if $(NVCC),$(if $(SANITIZE),,cuda))
$(BUILD)/tests/test_placement: | cuda-shim
