"""What a run directory records of its data split, so that a resumed run continues on the same one."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.core.sample import Sample
from facetrain.datasets.base import Dataset, split_hold_out
from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.formats.legacy_splits import read_legacy_splits
from facetrain.storage.run_directory import RunDirectory

RULES_VERSION = 2  # releases up to 0.3.1 had the rules of `read_legacy_splits`, and wrote no version


@dataclass(frozen=True)
class StoredSplit:
    """The default is the state of a run that has not begun.

    Attributes:
        held_out_names: The names of the images that the run held out, if it did.
        is_legacy: Whether the run began under the rules of 0.3.1.
    """

    held_out_names: frozenset[str] | None = None
    is_legacy: bool = False

    @classmethod
    def read(cls, run_directory: str | None) -> "StoredSplit":
        if not (run_directory and (run := RunDirectory(Path(run_directory))).is_started):
            return cls()
        path = run.held_out_names
        names = frozenset(map(os.fsdecode, path.read_bytes().splitlines())) if path.exists() else None
        has_begun = names is not None or run.last_checkpoint.exists() or run.cascade_stages.exists()
        return cls(names, has_begun and not run.split.exists())

    def write(self, run: RunDirectory, held_out: Sequence[Sample] | None) -> None:
        if not self.is_legacy:
            write_file(run.split, json.dumps({"rules_version": RULES_VERSION}) + "\n")
        if held_out is not None and self.held_out_names is None:
            write_file(run.held_out_names, "".join(f"{sample.name}\n" for sample in held_out))

    def read_dataset(self, dataset: Dataset) -> tuple[list[Sample], list[Sample] | None]:
        return (
            read_legacy_splits(dataset)
            if self.is_legacy and isinstance(dataset, DirectoryDataset)
            else dataset.read_splits()
        )

    def hold_out(self, samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
        """Return the training and the held-out samples."""
        if self.held_out_names is None:
            return split_hold_out(samples, group_duplicates=not self.is_legacy)
        if not (held_out := [sample for sample in samples if sample.name in self.held_out_names]):
            raise FacetrainError(
                f"the dataset has none of the images in the run's {RunDirectory.held_out_names}; "
                "set data.root to the directory that the run began with"
            )
        return [sample for sample in samples if sample.name not in self.held_out_names], held_out
