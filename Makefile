PYTHON ?= python3
BIN := .venv/bin
# One worker for each core, up to four. Each takes whole files. No idle thread may spin, as those
# of OpenMP and of NumPy's BLAS would.
WORKERS ?= auto
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) \
	--maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-cuda lint bench wheelhouse test-gpu bench-gpu bench-gpu-steps

demo: .venv/installed
	$(BIN)/jt-stream demo

test: .venv/ready
	$(PYTEST) --ignore tests/cuda

test-slow: .venv/ready
	$(BIN)/pytest -m slow

# Needs no GPU. Without nvcc, the kernels still run on the host and the rest is skipped.
test-cuda: .venv/cuda
	$(PYTEST) tests/cuda

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/pip install --quiet --editable ".[bench]"
	for name in depthwise depthwise_3d weight_grad max_pool whole_image torch_modules volumes mednext dice crop_norms accuracy streaming slides frozen patches slide_labels segmentation per_sample training first_step scaling gpu_estimate; do \
		$(BIN)/python benchmarks/$$name.py --write || exit; \
	done

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# Adds the tools for tests and lint, and PyTorch as a reference.
.venv/ready: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/cuda: .venv/ready
	if command -v nvcc >/dev/null; then $(BIN)/pip install --quiet --editable ".[cuda]"; fi
	touch $@

# For a GPU machine with no network. Its own Python brings NVIDIA's wheels and PyTorch; what we
# carry there goes into a folder in front of them. See docs/gpu.md.
GPU_PYTHON_VERSION ?= 3.12
CARRIED := astunparse cachetools hypothesis imagecodecs jittor 'numpy<2' openslide-bin \
	openslide-python pillow psutil pytest pytest-xdist setuptools shapely tifffile tqdm
ON_GPU := PYTHONPATH=$(CURDIR)/.gpu:$(CURDIR) use_mpi=0 FAST_COMPILE=0 \
	timeout --signal=INT --kill-after=10 500 $(PYTHON)
KERNEL_TESTS := -m pytest tests/cuda/test_kernels.py
# LAUNCHER=1 keeps Jittor on the CPU, and runs the kernels in programs built by nvcc.
NO_JITTOR := nvcc_path=

wheelhouse: .venv/ready
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir wheelhouse 'jittor>=1.3.11,<1.3.12'
	$(BIN)/pip download --quiet --dest wheelhouse --find-links wheelhouse --only-binary :all: \
		--python-version $(GPU_PYTHON_VERSION) $(CARRIED)

.gpu/ready:
	$(PYTHON) -m pip install --quiet --no-index --find-links wheelhouse --target .gpu $(CARRIED)
	touch $@

test-gpu: .gpu/ready
	$(MAKE) --jobs --keep-going --output-sync gpu-$(if $(LAUNCHER),launcher,jittor) \
		gpu-memcheck gpu-racecheck

gpu-jittor:
	$(ON_GPU) $(KERNEL_TESTS) tests/cuda/test_streaming.py tests/cuda/test_libraries.py \
		--cuda jittor

gpu-launcher:
	$(NO_JITTOR) $(ON_GPU) $(KERNEL_TESTS) tests/cuda/test_streaming.py --cuda launcher -n 4

gpu-memcheck gpu-racecheck: gpu-%:
	$(NO_JITTOR) $(ON_GPU) $(KERNEL_TESTS) --cuda $* -n 4

bench-gpu: .gpu/ready
	$(if $(LAUNCHER),$(NO_JITTOR)) $(ON_GPU) benchmarks/gpu.py --write $(if $(LAUNCHER),--launcher)

bench-gpu-steps: .gpu/ready
	$(ON_GPU) benchmarks/gpu_steps.py --write
