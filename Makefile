# Everyday commands. Each sets up what it needs, in .venv and build.
# With VENV=/some/venv given, that environment is used as it is and nothing is installed.
VENV ?= .venv
JOBS ?= $(shell nproc)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
MAKEFLAGS += --no-print-directory

# The C tests run in one of these builds: `make test-c B=tsan`. Assertions stay on in all of them.
B ?= dev
CMAKE_dev := -DNORIA_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python
CMAKE_asan := -DNORIA_SANITIZE=address,undefined
CMAKE_tsan := -DNORIA_SANITIZE=thread
CMAKE_clang := -DCMAKE_C_COMPILER=clang
DIR := $(if $(filter dev,$(B)),build,build/$(B))
BUILD := cmake --build $(DIR) --parallel $(JOBS) --target

C_FILES = $(shell git ls-files -co --exclude-standard '*.c' '*.h')
F ?= $(C_FILES) .

.PHONY: ext test-c lint

$(DIR)/build.ninja:
	cmake -S . -B $(DIR) -G Ninja -DCMAKE_BUILD_TYPE=RelWithDebInfo \
	    -DCMAKE_C_FLAGS_RELWITHDEBINFO="-O2 -g" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	    -DNORIA_TESTS=ON $(CMAKE_$(B))

ext: $(DIR)/build.ninja
	@$(BUILD) noria_core test_libraries

test-c: $(DIR)/build.ninja
ifdef T
	@$(BUILD) test_$(T:test_%=%)
	@ctest --test-dir $(DIR) --verbose -R '^test_$(T:test_%=%)$$'
else
	@$(BUILD) c_tests
	@ctest --test-dir $(DIR) --output-on-failure --parallel $(JOBS)
endif

lint: $(DIR)/build.ninja
	@$(BUILD) build.ninja >/dev/null
	$(if $(filter %.c %.h,$(F)),clang-format --dry-run --Werror $(filter %.c %.h,$(F)))
	$(if $(filter %.c,$(F)),echo $(filter %.c,$(F)) | xargs -n1 -P$(JOBS) clang-tidy --quiet -p $(DIR))
	$(if $(filter-out %.c %.h,$(F)),ruff format --check $(filter-out %.c %.h,$(F)))
	$(if $(filter-out %.c %.h,$(F)),ruff check $(filter-out %.c %.h,$(F)))
	$(if $(filter python/% .,$(filter-out %.c %.h,$(F))),mypy)
