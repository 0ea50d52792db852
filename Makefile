# make train | test | ecosystem | sanitize | lint | format | install | bench | bazel
#   CUDA=0|1   build without or with CUDA; 1 where there is an NVIDIA driver
#   ARCH=90    compile kernels for these compute capabilities alone (comma-separated)
#   ARGS="..." flags for train, bench and bazel
CUDA ?= $(if $(wildcard /proc/driver/nvidia/version /usr/lib/wsl/lib/libcuda.so.1),1,0)
PREFIX ?= $(HOME)/.local
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/mezzo
ENV := $(CACHE)/env-$(shell sha256sum environment.yml | cut -c1-12)-cuda$(CUDA)
OUTPUT := $(CACHE)/build-$(shell pwd | sha256sum | cut -c1-12)-cuda$(CUDA)
BIN := $(OUTPUT)/execroot/mezzo/bazel-out/k8-opt/bin

# Batch mode leaves no server behind. conda's `bazel` wrapper breaks quoted arguments, so call the program under it.
# Its helper programs find their libraries by a relative path, so they must unpack inside the environment.
BAZEL := MEZZO_ENV=$(ENV) CC=$(ENV)/bin/x86_64-conda-linux-gnu-gcc AR=$(ENV)/bin/x86_64-conda-linux-gnu-ar \
  JAVA_HOME=$(ENV)/lib/jvm PATH=$(ENV)/x86_64-conda-linux-gnu/bin:/usr/bin:/bin </dev/null \
  $(ENV)/bin/bazel-real --batch --output_user_root=$(ENV)/share/bazel --output_base=$(OUTPUT)
FLAGS := $(if $(ARCH),--cuda_archs=$(ARCH))

.PHONY: train test ecosystem sanitize lint format install bench bazel build environment

train: build
	@$(BIN)/tools/cli/mezzo train $(ARGS)

test: environment
	@$(BAZEL) test $(FLAGS) //...
	@$(ENV)/bin/python tools/build/count_tests.py $(BIN)/../testlogs

ecosystem: environment
	@$(BAZEL) build $(FLAGS) //tools/cli:mezzo //tests:logits
	@python3 tests/ecosystem/check.py $(BIN)/tools/cli/mezzo $(BIN)/tests/logits

sanitize: environment
	@$(BAZEL) test $(FLAGS) --config=sanitize //...

lint: environment
	@$(BAZEL) build $(FLAGS) //tools/cli:generated_sources
	@tools/build/lint.sh check $(ENV) $(BIN) $(CUDA)

format: environment
	@tools/build/lint.sh fix $(ENV) $(BIN) $(CUDA)

install: environment
	@$(BAZEL) build $(FLAGS) //tools/cli:mezzo //:libmezzo.so
	@tools/build/install.sh $(ENV) $(BIN) "$(PREFIX)"

bench: build
	@python3 tools/benchmarks/compare.py --mezzo $(BIN)/tools/cli/mezzo $(ARGS)

bazel: environment
	@$(BAZEL) $(ARGS)

build: environment
	@$(BAZEL) build $(FLAGS) //tools/cli:mezzo

environment:
	@tools/build/environment.sh $(ENV) $(CUDA)
