PYTHON ?= python3
BIN := .venv/bin
OUT ?= runs/demo
OLDEST := .venv/oldest-transformers

# The test environment is compiled as it is imported, since most of it never is.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-vllm lint

install: .venv/.installed

demo: .venv/.installed
	$(BIN)/vlm-merger demo --out $(OUT) $(if $(IMAGE),--image "$(IMAGE)") $(ARGS)

# The models are so small that two processes do more than two threads.
test: .venv/.developing
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# VLLM is the folder of an environment that has vLLM and the plugin. See docs/serving.md.
test-vllm: .venv/.developing
	@test -x "$(VLLM)/bin/vllm" || { echo "Name an environment with vLLM: make test-vllm VLLM=DIR"; exit 1; }
	OMP_NUM_THREADS=1 VLLM="$(VLLM)" $(BIN)/pytest -m vllm tests/serving $(ARGS)

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# Exports are also tested on the oldest transformers that they support, which is kept apart.
# decord has a Linux wheel only for x86-64.
.venv/.developing: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/pip install --quiet --no-compile --upgrade --no-warn-conflicts --target $(OLDEST) transformers==5.17.0
	[ "$$(uname -sm)" != "Linux x86_64" ] || $(BIN)/pip install --quiet decord
	touch $@ .venv/.installed
