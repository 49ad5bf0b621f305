# Every target does its own set-up. PYTHON picks the interpreter (3.10 to 3.13).
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEVELOPING := .venv/.developing

.PHONY: install demo test-tools test test-builds test-slow test-generated test-unit test-container test-gpu test-native
.PHONY: gpu-kit bench docs lint clean

install: $(DEVELOPING)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch==2.13.0 --editable '.[hf]'
	touch $@

$(DEVELOPING): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[hf,generate,api,peft,sklearn,tensorflow,jax,dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/build-repo --model examples/minilm.py

# The programs that the tests need beside Python packages. Then bytecode, in case Python is told to write none.
test-tools: install
	for script in tests/setup/*.sh; do test ! -f $$script || bash $$script || exit; done
	$(BIN)/python -m compileall -q repo_builder

# Four tiers, each of which leaves out the later ones. More tests at once than cores, since they often wait for Triton.
TIER := $(BIN)/pytest --numprocesses 3 --dist loadgroup
ELSEWHERE := container or gpu or native

test: test-tools
	$(TIER) -m 'not (builds or slow or generated or $(ELSEWHERE))'

test-builds: test-tools
	$(TIER) -m 'builds and not (slow or generated or $(ELSEWHERE))'

test-slow: test-tools
	bash tests/setup/slow/timm.sh
	$(TIER) -m 'slow and not (generated or $(ELSEWHERE))'

test-generated: test-tools
	$(TIER) -m 'generated and not ($(ELSEWHERE))'

test-unit: install
	$(BIN)/pytest -m unit

test-container: install
	bash tests/servers/container/setup.sh
	bash tests/setup/python.sh
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m container

test-gpu: install
	$(BIN)/pytest -m gpu

# TRITON_DIR is any Triton installation with NVIDIA's ONNX Runtime, PyTorch and Python backends.
TRITON_DIR ?= /opt/tritonserver
test-native: install
	TRITON_DIR='$(abspath $(TRITON_DIR))' $(BIN)/pytest --numprocesses 2 --dist loadgroup -m native

bench: install
	$(BIN)/python -m benchmarks $(if $(wildcard $(TRITON_DIR)),--triton-dir '$(TRITON_DIR)')

# For a GPU machine with no network: see docs/servers.md.
gpu-kit: $(INSTALLED)
	$(BIN)/python scripts/gpu_kit.py

docs: install
	$(BIN)/python scripts/command_reference.py >docs/commands.md
	$(BIN)/python scripts/project_schema.py >templates/build-repo.schema.json

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf .venv .build-repo .gpu-kit dist
