PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TRAINS := $(VENV)/.trains
READY := $(VENV)/.ready
MINIO := $(VENV)/minio/bin/minio
S3FS := $(VENV)/s3fs
LOWEST := $(VENV)/lowest
NEWEST := $(VENV)/newest
VERL := $(VENV)/verl
HOSTS := torchtitan axolotl sentence_transformers
CONDA ?= micromamba
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: setup demo test test-all test-versions test-newest $(HOSTS:%=test-%)
.PHONY: ptx minio lint docs format bench gpu gpu-pack

setup: $(READY)

$(TRAINS): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) ".[train]"
	touch $@

$(READY): $(TRAINS)
	$(INSTALL) ".[dev]"
	touch $@

demo: $(TRAINS)
	$(BIN)/stepwell train

# Idle OpenMP threads would spin, on the core that the other worker needs.
test: $(READY)
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# The slow tests and the benchmarks start it themselves, on a free port of the loopback interface.
minio: $(MINIO)

$(MINIO): | $(TRAINS)
	@command -v $(CONDA) >/dev/null || { echo "MinIO comes from conda-forge: install micromamba, or give CONDA=conda"; exit 1; }
	$(CONDA) create --quiet --yes --prefix $(abspath $(VENV))/minio --override-channels --channel conda-forge minio-server

# A peer in the benchmarks. It pins another botocore than moto takes, so it has a folder of its own.
$(S3FS): | $(TRAINS)
	$(BIN)/python -m pip install --quiet --target $@ s3fs

test-all: test ptx minio test-versions
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# The main environment has the newest release of each dependency, and this one the oldest allowed.
$(LOWEST)/.ready: pyproject.toml constraints.txt constraints-lowest.txt | $(TRAINS)
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --constraint constraints.txt \
		--constraint constraints-lowest.txt --editable ".[trl,lora,lightning,cloud,hub]" \
		pytest hypothesis omegaconf torchdata "moto[s3]" flask flask-cors
	touch $@

# The newest torch and Triton. PyPI has torch only with several GB of CUDA, and conda-forge without.
$(NEWEST)/.ready: pyproject.toml constraints-newest.txt | $(TRAINS)
	@command -v $(CONDA) >/dev/null || { echo "This torch comes from conda-forge: install micromamba, or give CONDA=conda"; exit 1; }
	rm -rf $(NEWEST)
	$(CONDA) create --quiet --yes --prefix $(abspath $(NEWEST)) --override-channels --channel conda-forge \
		python=3.13 pip "pytorch=$$(sed -n 's/^torch==//p' constraints-newest.txt)=cpu*"
	$(NEWEST)/bin/python -m pip install --quiet --constraint constraints-newest.txt \
		--editable ".[triton]" pytest pytest-xdist hypothesis transformers torchdata bitsandbytes \
		torch-optimi came-pytorch apollo-torch prodigyopt schedulefree pytorch-optimizer
	touch $@

test-newest: $(NEWEST)/.ready
	OMP_WAIT_POLICY=passive $(NEWEST)/bin/pytest --numprocesses 2 --dist loadfile -m "not slow" \
		tests/gpu tests/kernels tests/optim tests/stepper tests/checkpoint/test_resume.py \
		tests/checkpoint/test_background.py tests/checkpoint/test_compatibility.py

# verl pins an older transformers than the main environment has.
$(VERL)/.ready: pyproject.toml constraints.txt | $(TRAINS)
	$(PYTHON) -m venv --clear $(VERL)
	$(VERL)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[verl]" \
		"verl==0.9.1" pytest hypothesis
	touch $@

# torchtitan and axolotl ask for several GB of GPU libraries, and axolotl for Python 3.12, which its
# code does not need. With scikit-learn there, every import of transformers is slower.
# So each host gets a folder with only what it imports, in front of the main environment.
$(HOSTS:%=$(VENV)/%/.ready): $(VENV)/%/.ready: constraints-%.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --ignore-requires-python \
		--target $(@D) --requirement $<
	touch $@

$(HOSTS:%=test-%): test-%: $(VENV)/%/.ready
	PYTHONPATH=$(abspath $(<D))$${PYTHONPATH:+:$$PYTHONPATH} $(BIN)/pytest \
		--disable-plugin-autoload tests/integrations/test_$*.py

test-versions: $(LOWEST)/.ready $(VERL)/.ready $(HOSTS:%=test-%) test-newest
	$(LOWEST)/bin/pytest -m "not slow" tests/integrations tests/recipe/test_loading.py \
		tests/dialects/test_detection.py tests/cli/test_checkpoints.py tests/cli/test_data.py \
		tests/cli/test_tokens.py tests/cli/test_chat.py
	$(VERL)/bin/pytest tests/integrations/test_verl.py

# The GPU kernels as they are compiled for an H100, executed on the CPU.
ptx: $(READY)
	OMP_NUM_THREADS=1 PYTHONPATH=tests:$$PYTHONPATH $(BIN)/pytest --numprocesses 2 -p ptx.plugin \
		tests/gpu/test_triton.py -k "not benchmark"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The manual, in site/. A broken link or a docstring that does not parse fails it.
docs: $(READY)
	$(BIN)/mkdocs build --strict

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: $(READY) minio $(S3FS)
	$(BIN)/python -m benchmarks

# Installs nothing: it runs this tree on the Python at hand, which needs a GPU build of torch and
# Triton. All else comes from `make gpu-pack`, or else from that Python.
gpu:
	$(PYTHON) tests/gpu/card.py run

# For a machine with no network, whose Python is FOR: `make gpu-pack FOR=3.12` fills .gpu-pack/.
gpu-pack:
	$(PYTHON) tests/gpu/card.py pack "$(FOR)"
