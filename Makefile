PYTHON ?= python3
BIN := .venv/bin
NODE_PACKAGES := extensions/node_modules/.package-lock.json

.PHONY: lab test test-slow check extension

lab: .venv/user
	$(BIN)/workbench

# A file's tests share their launches, so each file goes to one worker.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -rfEs

# SLOW=1 adds the slow tier, which is quicker than one after the other, since the tiers share their fixtures.
test: .venv/developer
	$(PYTEST) $(if $(SLOW),,-m "not slow") $(ARGS)

# It needs the Debian packages that .ci/run lists.
test-slow: .venv/developer
	$(PYTEST) -m slow $(ARGS)

check: .venv/developer $(NODE_PACKAGES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd extensions && npm run --silent check

# Only this and `check` need Node.
extension: $(NODE_PACKAGES)
	cd extensions && npm run --silent format && npm run --silent build

$(NODE_PACKAGES): extensions/package-lock.json
	cd extensions && npm ci --ignore-scripts --no-audit --no-fund

# torch goes in first, because DeepSpeed's build looks for it. Even an editable install copies the extension.
.venv/developer: EXTRAS := [dev]
.venv/user .venv/developer: pyproject.toml constraints.txt extensions/built/sources.sha256
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.$(EXTRAS)'
	touch .venv/user $@
