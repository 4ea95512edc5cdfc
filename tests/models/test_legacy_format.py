"""Checkpoints in the file format of torch before 1.6."""

import os
from pathlib import Path

import pytest
import torch

from facetrain import FacetrainError
from facetrain.models.checkpoints import read_checkpoint


def save_legacy(content):
    torch.save(content, "weights.pth", _use_new_zipfile_serialization=False)
    return Path("weights.pth")


def test_tensors_equal_those_saved():
    matrix = torch.randn(4, 6)
    expected = torch.nn.BatchNorm2d(3).state_dict() | {"matrix": matrix, "view": matrix.T[2:], "half": matrix.half()}
    torch.testing.assert_close(read_checkpoint(save_legacy(expected)), expected, rtol=0, atol=0)


def test_a_truncated_file_is_refused():
    path = save_legacy({"matrix": torch.randn(4, 6)})
    content = path.read_bytes()
    for length in range(2, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(FacetrainError, match="truncated"):
            read_checkpoint(path)


def test_code_in_the_file_is_not_run():
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, ("created",)

    with pytest.raises(FacetrainError, match="more than tensors"):
        read_checkpoint(save_legacy({"matrix": CreatesDirectory()}))
    assert not Path("created").exists()
