"""Finding byte-identical image files, which must not be in two splits."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from facetrain.core.file_io import compute_digest
from facetrain.core.sample import Sample
from facetrain.datasets.image_info import get_image_info


def find_duplicate_groups(samples: Sequence[Sample]) -> list[list[int]]:
    """Return the ascending indices of each group of identical files. Empty and unreadable files are in no group.

    A file is read in full only if another has the same byte count and tail checksum.
    """
    keys = [info.byte_count << 32 | info.tail_checksum for info in map(get_image_info, samples)]
    key_counts, groups = Counter(keys), defaultdict(list)
    for index, key in enumerate(keys):
        if key and key_counts[key] > 1:
            with suppress(OSError):  # sample validation reports the file
                groups[compute_digest(samples[index].path)].append(index)
    return [group for group in groups.values() if len(group) > 1]


def exclude_duplicates(samples: Sequence[Sample], reserved: Sequence[Sample]) -> tuple[list[Sample], list[str]]:
    """Return the `samples` whose file equals none of `reserved`, and a message for each excluded copy."""
    all_samples = [*reserved, *samples]
    groups = [group for group in find_duplicate_groups(all_samples) if group[0] < len(reserved)]
    originals = {index: all_samples[group[0]].path for group in groups for index in group}
    problems = [
        f"{all_samples[index].path}: not trained on, as it is identical to the validation or test image {original}"
        for index, original in sorted(originals.items())
        if index >= len(reserved) and all_samples[index].path != original
    ]
    return [sample for index, sample in enumerate(samples, len(reserved)) if index not in originals], problems
