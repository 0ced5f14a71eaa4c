# `make setup` needs the network and no root. After it every target works offline, and `test-all` after `setup-all`.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODELS := $(addprefix HuggingFaceTB/SmolLM2-,135M-Instruct 360M-Instruct 1.7B-Instruct)
# Only `make test-all` runs on this one's weights.
MIXTURE := ibm-granite/granite-3.1-1b-a400m-instruct
# The quick tests read only the chat templates and tokenizers of these.
TOKENIZERS := HuggingFaceTB/SmolLM3-3B $(MIXTURE) openai-community/gpt2
PROMPT ?= Write a Python function that merges two sorted lists.
export PROMPT
PYTEST := HF_HUB_OFFLINE=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
QUICK := smoke or not (slow or ray)

.PHONY: setup setup-all demo test test-all lint benchmark gpu gpu-smoke gpu-benchmark gpu-tests gpu-present
.DELETE_ON_ERROR:

setup: $(VENV)/.installed $(VENV)/.downloaded

setup-all: setup $(VENV)/.downloaded-all

demo: setup
	HF_HUB_OFFLINE=1 $(BIN)/specdec generate --runtime ray "$$PROMPT"

test: setup
	$(PYTEST) -m '$(QUICK)' $(PYTEST_ARGS)

# The quick tests first, then the rest.
test-all: setup-all test
	$(PYTEST) -m 'not ($(QUICK))' $(PYTEST_ARGS)

# Beside llama.cpp, as in: make benchmark ARGS='model.gguf --llama-draft draft.gguf'
benchmark: setup
	$(BIN)/python -m benchmarks.llama_cpp $(ARGS)

# These need no setup, so that they also run with a GPU host's own Python.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
GPU_TESTS := tests/specdec_core/backends/cuda
GPU_PYTEST = HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest --verbose --numprocesses 6

gpu: gpu-smoke gpu-benchmark gpu-tests

gpu-smoke: gpu-present
	$(GPU_PYTEST) $(GPU_TESTS)/test_round.py

gpu-benchmark: gpu-present
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m benchmarks.gpu $(if $(VLLM_PYTHON),--vllm-python $(VLLM_PYTHON))

gpu-tests: gpu-present
	$(GPU_PYTEST) $(GPU_TESTS) tests/specdec_core/sampling/test_sampler.py \
		-k '(cuda or gpu) and not (test_round or test_compilation)'

gpu-present:
	@$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')"

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	$(BIN)/python -m pip install --no-deps trl==1.20.0 # for the chat templates that it ships, which the tests read
	touch $@

$(VENV)/.downloaded: | $(VENV)/.installed
	$(BIN)/python scripts/download_models.py $(MODELS) --without-weights $(TOKENIZERS)
	touch $@

$(VENV)/.downloaded-all: | $(VENV)/.installed
	$(BIN)/python scripts/download_models.py $(MIXTURE)
	touch $@
