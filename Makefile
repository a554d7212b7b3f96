PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# The release that the tests and the published figures use.
TORCH ?= torch==2.13.0
# A file name is text: make must not expand it, nor the shell split it.
override IMAGE := $(value IMAGE)
# Many programs use variables called MODEL and TEXT, so they count only on make's own command line.
override MODEL := $(if $(filter command line,$(origin MODEL)),$(value MODEL))
override TEXT := $(if $(filter command line,$(origin TEXT)),$(value TEXT))
export IMAGE MODEL TEXT
SOURCES := pyproject.toml setup.py $(wildcard cython/*)

.PHONY: run ocr speak chat test lint bench cpu gpu dist check-dist clean

run: $(VENV)/examples.done
ifeq ($(MODEL),)
	@$(BIN)/python examples/resnet50.py $(if $(IMAGE),"$$IMAGE")
else
	@$(BIN)/python -m dnnlpy bench "$$MODEL"
endif

ocr: $(VENV)/libraries.done
	@$(BIN)/python examples/read_photo.py $(if $(IMAGE),-- "$$IMAGE")

speak: $(VENV)/libraries.done
	@$(BIN)/python examples/speak.py $(if $(TEXT),-- "$$TEXT")

chat: $(VENV)/chat.done
	@$(BIN)/python examples/chat.py $(if $(TEXT),-- "$$TEXT")

test: $(VENV)/test.done
	$(BIN)/python -m pytest --numprocesses=2 $(PYTEST_ARGS)

lint: $(VENV)/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.done $(VENV)/libraries.done $(VENV)/chat.done
	$(BIN)/python -m benchmarks --held-too --chart $(SUITES)

cpu gpu: $(VENV)/examples.done
	$(BIN)/python -m benchmarks.hardware --device=$@ --output=build/$@-report.txt

dist: $(VENV)/test.done
	rm -rf dist
	$(BIN)/python -m build

check-dist: dist
	tests/check_dist.sh $(PYTHON)

clean:
	rm -rf $(VENV) build dist *.egg-info dnnlpy/_runtime/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/examples.done: $(SOURCES) | $(BIN)/python
	@echo "Installing dnnlpy and the CPU device's runtime into $(VENV); this takes a few minutes."
	$(PIP) --editable ".[examples,onnx]"
	@touch $@

# These two ask for ONNX Runtime, and RapidOCR for an OpenCV that needs a display. It is pure
# Python, and runs on later versions than it lists.
$(VENV)/libraries.done: $(SOURCES) | $(BIN)/python
	@echo "Installing dnnlpy, the CPU device's runtime, RapidOCR and Piper into $(VENV)."
	$(PIP) --editable ".[libraries]"
	$(PIP) --no-deps --ignore-requires-python rapidocr-onnxruntime==1.4.4
	$(PIP) --no-deps piper-tts==1.8.0
	@touch $@

$(VENV)/chat.done: $(SOURCES) | $(BIN)/python
	@echo "Installing dnnlpy, the CPU device's runtime and the model's converter into $(VENV)."
	$(PIP) $(TORCH) --editable ".[chat]"
	@touch $@

$(VENV)/test.done: $(SOURCES) | $(BIN)/python
	@echo "Installing dnnlpy, the CPU device's runtime and the tests' libraries into $(VENV)."
	$(PIP) $(TORCH) --editable ".[test]"
	@touch $@ $(VENV)/examples.done

# OpenVINO needs only NumPy; its other dependency is telemetry. MONAI may ask for another PyTorch.
$(VENV)/bench.done: $(SOURCES) | $(BIN)/python
	@echo "Installing dnnlpy and its peers into $(VENV)."
	$(PIP) $(TORCH) --editable ".[bench]"
	$(PIP) --no-deps openvino monai
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	@touch $@
