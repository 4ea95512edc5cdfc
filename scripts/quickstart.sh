#!/usr/bin/env bash
# Install, then train, score, export and draw a result on the demo scenes. No data is downloaded.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

run=output/quickstart-$(date +%Y%m%d-%H%M%S)
facetrain train model=blazeface data=demo data.root=dataset/demo budget=60s run_dir="$run"
facetrain eval -w "$run/model.onnx" -d dataset/demo -f "$run/pred"
facetrain detect dataset/demo/WIDER_val/images/demo/val_00*.jpg -w "$run/model.onnx" --draw --output "$run/detect"

echo
echo "Look at $run/detect/drawn/ and $run/curves.png."
echo "Next, on real data:  source $venv/bin/activate && facetrain train model=blazeface budget=10m"
