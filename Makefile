# Every target installs what it needs into .venv first.
PYTHON ?= python$(shell cat .python-version)
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test lint lab export

demo: .venv/installed
	medcls reproduce brain

# The test processes keep freed memory for reuse, as the commands do.
test: export MALLOC_MMAP_MAX_ = 0
test: export MALLOC_TRIM_THRESHOLD_ = 1073741824
# The model hub's client overflows on a timeout of over 24 days, so none is inherited.
test: export HF_HUB_ETAG_TIMEOUT = 300
test: .venv/installed
	MEDCLS_CACHE=$$(mktemp -d) && export MEDCLS_CACHE && trap 'rm -rf "$$MEDCLS_CACHE"' EXIT && \
		OMP_NUM_THREADS=1 python tests/run_notebooks.py --n_workers 2
	OMP_NUM_THREADS=1 pytest -q -n 2

lint: .venv/installed
	ruff check .
	ruff format --check .
	mypy medcls
	before=$$(cat $$(find medcls -name '*.py' | sort) | cksum) && nbdev_export && \
		[ "$$before" = "$$(cat $$(find medcls -name '*.py' | sort) | cksum)" ] || \
		{ echo "medcls/ differed from the notebooks, and has been exported again."; exit 1; }

lab: .venv/installed
	jupyter lab notebooks/index.ipynb

export: .venv/installed
	ruff format .
	nbdev_clean
	nbdev_export

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[lab,dev]'
	touch $@
