# Installs into $(VENV) the wheels that suit this host. docs/runtimes.md gives the rules.

# A line for each GPU, such as "8.9, 570.86.15". A driver that fails prints other words.
# Where the locale has a decimal comma, awk would read a T4's 7.5 as 7.
GPUS := nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null
HOST := $(shell $(GPUS) | LC_ALL=C awk -F ', *' '/^[0-9.]+, *[0-9]/ { \
	if ($$1 + 0 >= 7.5) print "supported-gpu"; print ($$2 + 0 >= 580 ? "cuda-13" : "cuda-12") }')
PRESENT := $(foreach folder,$(notdir $(wildcard $(VENV)/lib/python*/site-packages/*.dist-info)), \
	$(firstword $(subst -, ,$(folder))))

# The extras that bring a TensorRT, and their packages. Of two that are present, the first is used.
EDITIONS := tensorrt-cu12 tensorrt rtx-cu12 rtx
PACKAGES.tensorrt-cu12 := tensorrt_cu12%
PACKAGES.tensorrt := tensorrt_cu13% tensorrt
PACKAGES.rtx-cu12 := tensorrt_rtx_cu12%
PACKAGES.rtx := tensorrt_rtx_cu13% tensorrt_rtx

# Another edition would rebuild every engine, so an installation keeps its own until it is told.
KEPT := $(foreach name,$(EDITIONS),$(if $(filter $(firstword $(PACKAGES.$(name))),$(PRESENT)),$(name)))
ASKED := $(shell echo '$(EDITION)' | tr A-Z a-z)
CHOSEN := $(firstword $(ASKED) $(KEPT) $(if $(filter supported-gpu,$(HOST)),tensorrt,rtx))
ifeq ($(filter $(CHOSEN),$(EDITIONS)),)
$(error EDITION is '$(EDITION)'. Use one of: $(sort $(EDITIONS)))
endif
TENSORRT := $(if $(filter cuda-12,$(HOST)),$(CHOSEN:-cu12=)-cu12,$(CHOSEN))
OTHER_TENSORRTS := $(filter \
	$(foreach name,$(filter-out $(TENSORRT),$(EDITIONS)),$(PACKAGES.$(name))),$(PRESENT))

# Its wheels are for CUDA 13 alone. Once installed, it stays through a driver's outage.
HAD_ORT_GPU := $(filter onnxruntime_gpu,$(PRESENT))
ORT_GPU := $(if $(filter %-cu12,$(TENSORRT)),,$(if $(filter supported-gpu,$(HOST))$(HAD_ORT_GPU),onnxruntime-gpu))

# The two ONNX Runtimes share their files, so removing one breaks the other.
UNWANTED := $(strip $(OTHER_TENSORRTS) $(if $(HAD_ORT_GPU),onnxruntime onnxruntime_gpu))
INSTALLED := $(VENV)/.installed-$(TENSORRT)$(ORT_GPU:%=+%)

# Standard TensorRT's package is a stub that fetches gigabytes, and neither it nor pip shows how far
# that has come. So pip gets a temporary folder of its own, whose size is printed as it grows.
IS_LARGE := $(filter tensorrt%,$(TENSORRT))
PROGRESS_SECONDS := 10
WITH_PROGRESS := export TMPDIR="$$(mktemp -d)"; \
	echo "Downloading TensorRT from NVIDIA. It is several gigabytes and takes minutes."; \
	while sleep $(PROGRESS_SECONDS) >/dev/null 2>&1; do \
		echo "  $$(du -sm "$$TMPDIR" 2>/dev/null | cut -f 1) MB so far"; \
	done & \
	trap 'kill $$!; rm -rf "$$TMPDIR"' EXIT; trap 'exit 1' HUP INT TERM;

.PHONY: install install-dev
install: $(INSTALLED)
install-dev: $(INSTALLED)-dev

# onnxruntime-gpu comes last, to overwrite onnxruntime. That stays listed, so pip never brings it back.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.installed-*
	$(if $(UNWANTED),$(BIN)/pip uninstall --quiet --yes $(UNWANTED))
	$(if $(IS_LARGE),@$(WITH_PROGRESS)) $(BIN)/pip install --quiet --editable '.[$(TENSORRT)]'
	$(if $(ORT_GPU),$(BIN)/pip install --quiet --editable '.[$(ORT_GPU)]')
	touch $@

$(INSTALLED)-dev: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[$(TENSORRT),grpc,otel,postgres,s3,dev]'
	touch $@
