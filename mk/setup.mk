# `make run`, and the set-up that it and the tests need.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# A second make, because flags come from packages that the first may have just installed.
IN_PARALLEL = --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(JOBS))

# The user's text travels in the environment, unexpanded, so neither make nor the shell reads it.
unexport MODEL PROMPT
run: export LATHE_RUN_MODEL := $(value MODEL)
run: export LATHE_RUN_PROMPT := $(value PROMPT)

.PHONY: run build-packages test-packages test-full-packages python-packages python-packages-full llama-cpp
run: build-packages
	@$(MAKE) $(IN_PARALLEL) --silent all >&2
	@$(BUILD)/lathe run -- "$$LATHE_RUN_MODEL" "$$LATHE_RUN_PROMPT" </dev/null

build-packages test-packages test-full-packages: %-packages:
	@CC='$(CC)' tools/install-packages.sh $*

# Homebrew leaves clang-format and clang-tidy off the path.
ifneq ($(ON_MACOS),)
export PATH := $(PATH):$(shell brew --prefix 2>/dev/null)/opt/llvm@14/bin
endif

PYTHON_BIN := .tools/venv/bin
python-packages: test-packages
	@tools/install-conda.sh torch $(LLAMA_CPP_VERSION)
	@tools/install-python.sh tests/requirements.txt

python-packages-full: python-packages
	@UV_CONSTRAINT=tests/requirements.txt tools/install-python.sh tests/requirements-full.txt

# The tests that compare with llama.cpp are skipped without it.
LLAMA_CPP_VERSION := 9222
LLAMA_CPP_HOME := .tools/llama.cpp-$(LLAMA_CPP_VERSION)
ifeq ($(LLAMA_CPP_BIN),)
ifneq ($(wildcard $(LLAMA_CPP_HOME)/installed)$(shell command -v micromamba 2>/dev/null),)
override LLAMA_CPP_BIN := $(CURDIR)/$(LLAMA_CPP_HOME)/bin
endif
endif
export LLAMA_CPP_BIN
# Judged by the value, which a second make inherits from the first.
llama-cpp: python-packages
	@$(if $(findstring $(CURDIR)/$(LLAMA_CPP_HOME)/bin,$(LLAMA_CPP_BIN)),tools/install-conda.sh llama.cpp $(LLAMA_CPP_VERSION))
