# What bench/check_gpu.py runs, in a folder that can be copied to a machine with only the CUDA
# toolkit and Python with numpy and pyyaml. See docs/cuda.md.
GPU_BUNDLE := $(BUILD)/gpu-bundle
GPU_SCRIPTS := $(addprefix bench/,check_gpu.py gpu_rig.py gpu_speed.py gpu_table.py \
	mixed_load.py serve_load.py synth_gguf.py)
# Every machine has these, and its driver needs its own.
SYSTEM_LIBRARIES := ld-linux|/lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc..)\.so

$(BUILD)/decode_floor: bench/decode_floor.cu $(BUILD)/obj/cuda-flags
	@$(NVCC) $(NVCC_FLAGS) -cudart static $< -o $@

# Only PTX, which the driver compiles for whatever GPU it has, without the newer instructions.
$(BUILD)/obj/oldest/%.o: %.cu $(wildcard src/backends/cuda/kernels/*.cuh src/backends/cuda/*.h)
	@mkdir -p $(@D)
	@echo "  NVCC $< (7.5)"
	@$(NVCC) $(NVCC_COMMON_FLAGS) -gencode arch=compute_75,code=compute_75 -c $< -o $@

$(BUILD)/oldest-cuda.so: $(CUDA_KERNELS:%.cu=$(BUILD)/obj/oldest/%.o) $(CUDA_HOST_OBJECTS) \
		$(CUDA_SUPPORT) $(CUDA_EXPORTS)
	@$(LINK_CUDA)

$(BUILD)/gpu-requirements.txt: tests/requirements.txt
	@mkdir -p $(@D)
	@grep '^gguf==' $< > $@

.PHONY: gpu-bundle gpu-bundle-programs gpu-bundle-python
gpu-bundle-programs: cuda $(addprefix $(BUILD)/,lathe load_clients tests/test_backends decode_floor oldest-cuda.so)

gpu-bundle-python: $(BUILD)/gpu-requirements.txt
	@UV_CONSTRAINT=tests/requirements.txt tools/install-python.sh $<

gpu-bundle: test-packages
	@$(MAKE) $(IN_PARALLEL) --silent gpu-bundle-programs gpu-bundle-python
	@rm -rf $(GPU_BUNDLE)
	@mkdir -p $(addprefix $(GPU_BUNDLE)/,lib tests oldest/tests)
	@for file in lathe load_clients liblathe-cuda.so decode_floor tests/test_backends; do \
		strip -o $(GPU_BUNDLE)/$$file $(BUILD)/$$file || exit 1; done
	@strip -o $(GPU_BUNDLE)/oldest/liblathe-cuda.so $(BUILD)/oldest-cuda.so
	@cp $(GPU_BUNDLE)/tests/test_backends $(GPU_BUNDLE)/oldest/tests/
	@cp $(GPU_SCRIPTS) $(GPU_BUNDLE)/
	@cp -RL $(PYTHON_BIN)/../lib/python*/site-packages/gguf* $(GPU_BUNDLE)/
	@rm -rf $(GPU_BUNDLE)/gguf/__pycache__ $(GPU_BUNDLE)/gguf/scripts
	@ldd $(addprefix $(BUILD)/,lathe tests/test_backends liblathe-cuda.so) | \
		awk '$$2 == "=>" { print $$3 }' | grep -Ev '$(SYSTEM_LIBRARIES)' | sort -u | \
		xargs cp -Lt $(GPU_BUNDLE)/lib
	@echo "$(GPU_BUNDLE) holds $$(du -sm $(GPU_BUNDLE) | cut -f1) MiB"
