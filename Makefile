# make train | test | ecosystem | sanitize | lint | format | install | package | check-package | wheel | check-wheel | bench | plans | bazel
#   CUDA=0|1   build without or with CUDA; 1 where there is an NVIDIA driver
#   ARCH=90    compile kernels for these compute capabilities alone (comma-separated); by default for this machine's GPUs,
#              and in install, package and wheel for all
#   ARGS="..." flags for train, bench and bazel; `make sanitize ARGS=build` only compiles
CUDA ?= $(if $(wildcard /proc/driver/nvidia/version /usr/lib/wsl/lib/libcuda.so.1),1,0)
PREFIX ?= $(HOME)/.local
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/mezzo
ENV := $(CACHE)/env-$(shell sha256sum environment.yml | cut -c1-12)-cuda$(CUDA)
LINTERS := $(CACHE)/linters-$(shell sha256sum tools/build/linters.yml | cut -c1-12)
OUTPUT := $(CACHE)/build-$(shell pwd | sha256sum | cut -c1-12)-cuda$(CUDA)
BIN := $(OUTPUT)/execroot/mezzo/bazel-out/k8-opt/bin
ARCHIVE := dist/mezzo-linux-x86_64-$(if $(filter 1,$(CUDA)),cuda13,cpu).tar.gz

# Batch mode leaves no server behind. conda's `bazel` wrapper breaks quoted arguments, so call the program under it.
# Its helper programs find their libraries by a relative path, so they must unpack inside the environment.
COMPILER = CC=$(ENV)/bin/x86_64-conda-linux-gnu-gcc
BAZEL = MEZZO_ENV=$(ENV) $(COMPILER) AR=$(ENV)/bin/x86_64-conda-linux-gnu-ar \
  JAVA_HOME=$(ENV)/lib/jvm PATH=$(ENV)/x86_64-conda-linux-gnu/bin:/usr/bin:/bin </dev/null \
  $(ENV)/bin/bazel-real --batch --output_user_root=$(ENV)/share/bazel --output_base=$(OUTPUT)
FOUND := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | grep -Ex '7[5-9]|[89].|1..' | paste -sd,)
FLAGS = $(if $(ARCH)$(FOUND),--cuda_archs=$(or $(ARCH),$(FOUND)))
products wheel-files: FOUND :=

.PHONY: train test ecosystem sanitize lint format install package check-package wheel wheel-files check-wheel bench plans bazel build products environment linters where

train: build
	@$(BIN)/tools/cli/mezzo train $(ARGS)

test: environment
	@$(BAZEL) test $(FLAGS) //...
	@$(ENV)/bin/python tools/build/count_tests.py $(BIN)/../testlogs

ecosystem: wheel
	@$(BAZEL) build $(FLAGS) //tools/cli:mezzo //tests:logits //tests:families //tests:exports //tests:generative //tests:imported //tests:language //tests:libdlpack_bridge.so //examples:t5
	@python3 tests/ecosystem/check.py $(BIN)/tools/cli/mezzo $(BIN)/tests/logits
	@python3 tests/ecosystem/families.py $(BIN)/tests/families
	@python3 tests/ecosystem/language.py $(BIN)/tests/language
	@python3 tests/ecosystem/pretrained.py $(BIN)/tools/cli/mezzo
	@python3 tests/ecosystem/exports.py $(BIN)/tools/cli/mezzo $(BIN)/tests/exports
	@python3 tests/ecosystem/generative.py $(BIN)/tests/generative
	@python3 tests/ecosystem/node_tests.py $(BIN)/tests/imported
	@python3 tests/ecosystem/imported.py $(BIN)/tests/imported
	@python3 tests/ecosystem/imported.py $(BIN)/tests/imported families
	@python3 tests/ecosystem/round_trip.py $(BIN)/tools/cli/mezzo $(BIN)/tests/imported
	@python3 tests/ecosystem/conversion.py $(BIN)/tools/cli/mezzo
	@python3 tests/ecosystem/dlpack.py $(BIN)/tests/libdlpack_bridge.so
	@python3 tests/ecosystem/t5.py $(BIN)/examples/t5
	@python3 -m pip install --quiet --no-deps --upgrade --target $(OUTPUT)/site dist/mezzo-*.whl
	@PYTHONPATH=$(OUTPUT)/site MPIRUN=$(ENV)/bin/mpirun python3 -m pytest -q -p no:cacheprovider tests/python tests/ecosystem/trainer_test.py

# Clang builds and runs the sanitized tests in less time than GCC.
ON_GCCS_LIBRARIES = --target=x86_64-conda-linux-gnu:--gcc-toolchain=$(ENV):--sysroot=$(ENV)/x86_64-conda-linux-gnu/sysroot
sanitize: COMPILER = CC=$(LINTERS)/bin/clang-22 BAZEL_CXXOPTS=$(ON_GCCS_LIBRARIES) BAZEL_LINKOPTS=$(ON_GCCS_LIBRARIES)
sanitize: OUTPUT := $(OUTPUT)-sanitize
sanitize: environment linters
	@$(BAZEL) $(or $(ARGS),test) $(FLAGS) --config=sanitize //...

lint: environment linters
	@$(BAZEL) build $(FLAGS) //:generated_sources
	@tools/build/lint.sh check $(LINTERS) $(ENV) $(BIN) $(CUDA)

format: linters
	@tools/build/lint.sh fix $(LINTERS)

install: products
	@tools/build/install.sh $(ENV) $(BIN) "$(PREFIX)" $(ENV)/lib
	@echo "Installed $(PREFIX)/bin/mezzo" >&2

package: products
	@rm -rf $(OUTPUT)/package && mkdir -p dist
	@tools/build/install.sh $(ENV) $(BIN) $(OUTPUT)/package/mezzo
	@tar --create --gzip --owner=0 --group=0 --file $(ARCHIVE) --directory $(OUTPUT)/package mezzo
	@echo "Wrote $(ARCHIVE)" >&2

check-package: package
	@tests/packaging/check.sh $(ENV) $(ARCHIVE) $(BIN)

wheel: environment
	@rm -f dist/mezzo-*.whl
	@$(ENV)/bin/python -m hatchling build --target wheel

wheel-files: environment
	@$(BAZEL) build $(FLAGS) //python:_native.abi3.so
	@tools/build/wheel_files.sh $(ENV) $(BIN) "$(PREFIX)"

check-wheel: wheel
	@tests/python/check.sh $(ENV) dist/mezzo-*.whl

products: environment
	@$(BAZEL) build $(FLAGS) //tools/cli:mezzo //:libmezzo.so

bench: environment
	@$(BAZEL) build $(FLAGS) //tools/cli:mezzo //tools/benchmarks:user_networks
	@python3 tools/benchmarks/compare.py --mezzo $(BIN)/tools/cli/mezzo --own $(BIN)/tools/benchmarks/user_networks $(ARGS)

plans: environment
	@$(BAZEL) build $(FLAGS) //tools/cli:mezzo //tools/benchmarks:user_networks
	@$(ENV)/bin/python tests/plans/check.py $(BIN)/tools/cli/mezzo $(BIN)/tools/benchmarks/user_networks --update

bazel: environment
	@$(BAZEL) $(ARGS)

build: environment
	@test -x $(BIN)/tools/cli/mezzo || echo "Compiling Mezzo (once; some minutes on two cores)" >&2
	@$(BAZEL) build $(FLAGS) //tools/cli:mezzo

environment:
	@tools/build/environment.sh environment.yml $(ENV) $(CUDA)

linters:
	@tools/build/environment.sh tools/build/linters.yml $(LINTERS) 0

where: environment
	@echo $(ENV)
