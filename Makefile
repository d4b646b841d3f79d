PYTHON ?= python3
BIN := .venv/bin
UV := .tools/bin/uv

.PHONY: setup demo test test-long docs bench lint lock

setup: .venv/.installed

demo: setup
	$(BIN)/fl-dpftrl compare --model scattering --out results \
		--strategy non-private,flower-dp,independent,auto,independent-sampled

test: setup
	. .ci/environment && $(BIN)/pytest -n 2 --dist worksteal

test-long: setup
	.ci/system-packages
	. .ci/environment && .ci/slow -m long
	.ci/pytorch -m long

docs: setup
	$(BIN)/python -m docsite.reference
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: setup $(UV)
	$(BIN)/python -m benchmarks

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(UV)
	$(UV) pip compile pyproject.toml --extra simulation --group dev --universal \
		--python-version 3.11 --no-header --no-annotate --quiet -o requirements.lock

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv==0.13.15

# Without compiled bytecode, importing TensorFlow is very slow where Python may not write any.
.venv/.installed: requirements.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip sync --quiet --python .venv --compile-bytecode requirements.lock
	$(UV) pip install --quiet --python .venv --no-deps --editable .
	touch $@
