PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-image lint tools lock benchmark-cpu benchmark-gpu benchmark-pipelines sweep-models sweep-libraries
.PHONY: prepare-examples sweep-examples benchmark-examples

run: install
	$(BIN)/enginesmith serve $(ARGS)

test: install-dev
	$(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# The images, in real containers. It takes minutes and gigabytes, so `test` leaves it out.
DOCKER ?= docker
test-image: install-dev
	$(DOCKER) build --target cpu --tag enginesmith-test:cpu .
	$(DOCKER) build --build-arg EDITION=rtx --tag enginesmith-test:rtx .
	TEST_IMAGE_DOCKER='$(DOCKER)' $(BIN)/python -m pytest tests/image $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark-gpu: NEEDS = torch torchvision transformers '.[jpeg]'
benchmark-gpu: .venv-peers/.perf-analyzer
benchmark-pipelines: NEEDS = torch torchvision
benchmark-cpu benchmark-gpu benchmark-pipelines: benchmark-%: install-dev .venv-peers/.installed
	$(BIN)/pip install --quiet --editable '.[benchmarks]' $(NEEDS)
	$(BIN)/python -m benchmarks $* --peers .venv-peers/lib/python*/site-packages $(ARGS)

.venv-peers/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@

# Its wheel needs a newer C library than Debian 12's.
.venv-peers/.perf-analyzer: .venv-peers/.installed
	.venv-peers/bin/pip install --quiet --no-deps perf-analyzer==2.60.0
	touch $@

# Published models, with no options. Preparing them takes the network, PyTorch and 2 GB.
MODELS ?= .models
RESULTS ?= benchmarks/results/published.jsonl
sweep-models: install-dev .venv-models/.installed
	.venv-models/bin/python -m benchmarks.sweeps.published.prepare $(MODELS)
	$(BIN)/python -m benchmarks.sweeps.published $(MODELS) --out $(RESULTS) $(ARGS); status=$$?; \
		$(BIN)/python -m benchmarks.sweeps.published.table $(RESULTS) && exit $$status

# Models from one command each, judged by their own libraries. Ultralytics is AGPL, and stays here.
sweep-libraries: .venv-libraries/.installed
	.venv-libraries/bin/python -m benchmarks.sweeps.libraries $(MODELS)/libraries $(ARGS)

# examples/ocr and examples/whisper on their real weights, beside RapidOCR and transformers.
prepare-examples: install-dev
	$(BIN)/pip install --quiet --editable '.[export,benchmarks]' piper-tts scikit-image \
		--requirement examples/ocr/requirements.txt --requirement examples/whisper/requirements.txt
	$(BIN)/python -m benchmarks.pipeline_examples.prepare $(MODELS)/examples

sweep-examples: prepare-examples
	$(BIN)/python -m benchmarks.pipeline_examples.sweep $(MODELS)/examples

benchmark-examples: prepare-examples
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(MODELS)/onnxruntime-gpu onnxruntime-gpu
	$(BIN)/python -m benchmarks.pipeline_examples.speed $(MODELS)/examples \
		--rapidocr-path $(MODELS)/onnxruntime-gpu $(ARGS)

.venv-libraries/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/pip install --quiet --editable '.[export]' pytest ultralytics
	touch $@

.venv-models/.installed: benchmarks/sweeps/published/prepare/requirements.txt
	$(PYTHON) -m venv .venv-models
	.venv-models/bin/pip install --quiet --requirement $<
	touch $@

# The programs that tests/deploy needs. Without them, those tests skip.
tools: .tools/bin/weed
.tools/bin/weed:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools" --override-channels --channel conda-forge \
		'seaweedfs>=4.18' etcd 'kubernetes-server>=1.30' kubernetes-client 'docker-compose>=2.24'

# The images' locked dependencies. Needs uv.
lock:
	docker/lock $(ARGS)

include install.mk
