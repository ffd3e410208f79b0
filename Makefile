PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard src/leadline/native/*.[hc]pp src/leadline/native/*.cu src/leadline/native/sim/*)
READY := .venv/.ready
# The tests' tensors are small, so a process a core beats threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -rfEs

.PHONY: setup demo test test-slow lint format bench sanitize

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

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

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
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/python tests/sanitized.py build/sanitize \
		tests/data tests/native tests/nn tests/plasticity tests/sim tests/forecast/live tests/agents/test_environment.py \
		-k "not interpreter and not compile and not million"

# The vendor's client pins an older databento-dbn, and hftbacktest an older NumPy, so each gets a folder of its own.
bench: $(READY)
	mkdir -p build && grep -v databento constraints.txt > build/peer.txt
	$(BIN)/python -m pip install --quiet --upgrade --constraint build/peer.txt --target build/peer databento
	PYTHONPATH=build/peer $(BIN)/python benchmarks/read_dbn.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/live.py
	$(BIN)/python benchmarks/plasticity.py
	$(BIN)/python benchmarks/verdicts.py
	$(PYTHON) -m venv build/hftbacktest && build/hftbacktest/bin/python -m pip install --quiet hftbacktest==2.4.4
	$(BIN)/python benchmarks/simulate.py --peer build/hftbacktest/bin/python
	$(BIN)/python benchmarks/plasticity.py --device cuda
	$(BIN)/python benchmarks/train_step.py
	$(BIN)/python benchmarks/simulate.py --device cuda
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target build/sb3 stable-baselines3
	PYTHONPATH=build/sb3 $(BIN)/python benchmarks/agents.py
	$(BIN)/python benchmarks/components.py costs
