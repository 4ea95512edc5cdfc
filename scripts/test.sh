#!/usr/bin/env bash
# Every check that CI makes. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

ruff check .
ruff format --check .
mypy --cache-dir "$venv/mypy_cache"  # analyzing torch takes minutes, so a new clone reuses that
lint-imports
python -m compileall -q facetrain  # many tests start a process, which may be set not to cache bytecode
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
