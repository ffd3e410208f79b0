PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find src/leadline/native -name "*.[hc]pp" -o -name "*.cu")
READY := .venv/.ready
# The tests' tensors are small, so a process a core beats threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -rfEs

.PHONY: setup demo test test-slow check-install lint docs format bench sanitize

setup: $(READY)

$(READY): pyproject.toml constraints.txt CMakeLists.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/leadline demo -o runs/demo --force

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

FROM ?= sdist
check-install:
	PYTHON=$(PYTHON) .ci/install $(FROM)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

docs: $(READY)
	$(BIN)/mkdocs build --strict

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

# A second build of the extension, with ASan and UBSan, under the tests that drive native code.
sanitize: $(READY)
	rm -rf build/sanitize
	$(BIN)/python -m pip install --quiet --no-deps --target build/sanitize . \
		--config-settings cmake.define.LEADLINE_SANITIZE=ON --config-settings install.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python tests/helpers/sanitized.py build/sanitize \
		tests/data tests/native tests/nn tests/plasticity tests/features tests/trading/simulator tests/forecast/live tests/agents/test_environment.py \
		-k "not interpreter and not compile and not million"

# The peers get folders of their own: the vendor's client pins an older databento-dbn, and hftbacktest an older NumPy.
bench: export LEADLINE_BENCH = build/bench.jsonl
bench: DEVICE = $(shell $(BIN)/python -c "import torch; print('cuda' if torch.cuda.is_available() else 'cpu')")
bench: $(READY)
	mkdir -p build && rm -f $(LEADLINE_BENCH) && grep -v databento constraints.txt > build/peer.txt
	$(BIN)/python -m pip install --quiet --upgrade --constraint build/peer.txt --target build/vendor databento
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target build/peers \
		stable-baselines3 onnxruntime onnx onnxscript onnx-ir ml_dtypes flatbuffers
	$(PYTHON) -m venv build/hftbacktest && build/hftbacktest/bin/python -m pip install --quiet hftbacktest==2.4.4
	PYTHONPATH=build/vendor $(BIN)/python benchmarks/read_dbn.py
	$(BIN)/python benchmarks/read_feeds.py
	PYTHONPATH=build/peers $(BIN)/python benchmarks/live.py
	$(BIN)/python benchmarks/plasticity.py --device $(DEVICE)
	$(BIN)/python benchmarks/simulate.py --device $(DEVICE) --peer build/hftbacktest/bin/python
	$(BIN)/python benchmarks/strategies.py --device $(DEVICE) --peer build/hftbacktest/bin/python
	test $(DEVICE) = cpu || { \
		$(BIN)/python benchmarks/train_step.py && \
		$(BIN)/python benchmarks/train_step.py --rivals deeplob,tlob && \
		$(BIN)/python benchmarks/precision.py && \
		$(BIN)/python benchmarks/predict.py && \
		PYTHONPATH=build/peers $(BIN)/python benchmarks/agents.py && \
		$(BIN)/python benchmarks/scale.py --device cuda --days 100 --whole; }
	$(BIN)/python benchmarks/table.py
