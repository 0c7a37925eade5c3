# Each target installs what it lacks. CMAKE_FLAGS are passed to CMake, e.g. -DMBRIDGE_CUDA=OFF.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/mbridge
PYTHON := $(CACHE)/python/bin/python
JOBS ?= $(shell nproc)
BUILD := cmake --build build --parallel $(JOBS)
FUZZ_FLAGS ?= -seed=1 -runs=100000

.NOTPARALLEL:
.PHONY: all converter configure tokenizer python demo test bench bundle fuzz lint install package clean

all: configure
	$(BUILD)
	@$(MAKE) --no-print-directory tokenizer || echo "Going on without a tokenizer: only tokenised data can be read." >&2

converter: configure
	$(BUILD) --target mbridge

configure:
	@third_party/install_packages.sh build
	@if command -v nvcc >/dev/null; then third_party/install_cuda_headers.sh || echo "Going on without CUDA." >&2; fi
	@cmake -S . -B build -G Ninja --log-level=NOTICE $(CMAKE_FLAGS) >/dev/null

tokenizer:
	@[ -n "$$MBRIDGE_PYTHON" ] || third_party/install_tokenizer.sh $(CACHE)/tokenizer

python:
	@third_party/install_packages.sh test package
	@third_party/install_python.sh $(CACHE)/python

demo: converter
	@apps/demo.sh "$$MODEL"

test: python all
	ctest --test-dir build --output-on-failure --parallel $(JOBS)
	MBRIDGE_TRANSFORMERS_4=$(CACHE)/python/transformers-4 $(PYTHON) -m pytest $(PYTEST_FLAGS)

bench: converter python
	$(PYTHON) tests/bench/benchmark.py $(SUITES)

bundle: configure
	$(BUILD) --target bundle

# Also runs the property tests under the sanitizers.
fuzz: configure python
	@third_party/install_packages.sh lint
	@CC=clang CXX=clang++ cmake -S . -B build/fuzz -G Ninja -DMBRIDGE_FUZZERS=ON -DMBRIDGE_CUDA=OFF >/dev/null
	cmake --build build/fuzz --parallel $(JOBS) --target fuzz_pickle fuzz_safetensors fuzz_zip stream_test
	build/fuzz/test-bin/stream_test --gtest_brief=1
	$(PYTHON) -W ignore tests/fuzz/write_seeds.py build/fuzz/corpus
	for parser in pickle safetensors zip; do \
	  build/fuzz/tests/fuzz/fuzz_$$parser -verbosity=0 -print_funcs=0 -print_final_stats=1 -timeout=10 -artifact_prefix=build/fuzz/ \
	    $(FUZZ_FLAGS) build/fuzz/corpus/$$parser || exit; \
	done

lint: python configure
	$(BUILD) --target python_package
	@third_party/install_packages.sh lint
	PATH="$(CACHE)/python/bin:$$PATH" JOBS=$(JOBS) .ci/lint

install: all
	cmake --install build $(if $(PREFIX),--prefix "$(PREFIX)")

package: configure
	@third_party/install_packages.sh package
	$(BUILD)
	cpack --config build/CPackConfig.cmake

clean:
	rm -rf build
