#!/usr/bin/env bash
# Download and unpack what this folder lacks. Archives that you put here yourself are used.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source "$here/../../scripts/setup.sh"
python -m facetrain download wider_face --root "$here"
