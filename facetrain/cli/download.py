"""Download a data set in advance. Training and evaluation download missing parts automatically."""

import argparse
from pathlib import Path

from facetrain.datasets.public import wider_subsets
from facetrain.datasets.public.fddb import FDDB
from facetrain.datasets.public.wider import WiderFace


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=["wider_face", "fddb"])
    parser.add_argument("--root", type=Path, help="default: the user's cache")


def run(args: argparse.Namespace) -> None:
    if args.root:
        args.root.mkdir(parents=True, exist_ok=True)
    if args.name == "fddb":
        dataset = FDDB(args.root)
        print(f"{len(dataset.read_samples())} images, listed in {dataset.store.ensure_extracted('FDDB-folds')}")
        return
    store = WiderFace(args.root).store
    for part in store.parts:
        print(store.ensure_extracted(part))
    subset_directory = store.search_directories[-1] / "ground_truth"
    print(wider_subsets.find_subsets(store) or wider_subsets.fetch_subsets(subset_directory))
