import shutil
import tarfile
from dataclasses import replace

import pytest
from support.helpers import read_directory_contents, write_wider

from facetrain import FacetrainError
from facetrain.datasets.public import fddb, wider
from facetrain.datasets.public.wider import WiderFace
from facetrain.datasets.public.wider_subsets import SUBSETS
from facetrain.evaluation.benchmarks.wider import WiderBenchmark

SPLIT = "wider_face_split.zip"


@pytest.fixture
def archives(tmp_path):
    """A small set zipped as the official one is."""
    source = write_wider(tmp_path / "source", train={"a.jpg": ["1 2 30 30"]}, val={"b.jpg": ["3 4 30 30"]})
    for part in wider.PARTS:
        shutil.make_archive(tmp_path / "archives" / part, "zip", source, part)
    return tmp_path / "archives"


@pytest.fixture
def root_without_subsets(mini, tmp_path):
    (tmp_path / "wider").mkdir()
    for part in wider.PARTS:
        (tmp_path / "wider" / part).symlink_to(mini / part)
    return tmp_path / "wider"


def test_archive_is_downloaded_once_and_extracted_into_the_cache(data, mirror, cache):
    shutil.copy(data / SPLIT, mirror.directory)
    for _ in range(2):
        assert WiderFace().locate_label_file("val") == cache / "wider_face/wider_face_split/wider_face_val_bbx_gt.txt"
    assert len(WiderFace().read_samples("val", images=False)) == 3226
    assert mirror.requested_names == [SPLIT]


@pytest.mark.parametrize(("fault", "cause"), [("cut", "interrupted"), ("page", "wrong checksum"), ("absent", "404")])
def test_a_failed_download_installs_nothing_and_names_the_remedy(fault, cause, data, mirror, cache, monkeypatch):
    monkeypatch.setattr("facetrain.core.download.RETRY_DELAYS", (0,))
    if fault != "absent":
        (mirror.directory / SPLIT).write_bytes(
            b"<html>quota</html>" if fault == "page" else (data / SPLIT).read_bytes()
        )
    mirror.truncated_names = {SPLIT} if fault == "cut" else set()
    with pytest.raises(FacetrainError, match=f"{cause}.*put {SPLIT} .* in .*dataset/wider_face, or train on data=demo"):
        WiderFace().locate_label_file("val")
    assert [path.name for path in read_directory_contents(cache) if path.name != ".lock"] == [f".{SPLIT}.download"] * (
        fault == "cut"
    )

    mirror.truncated_names = set()
    shutil.copy(data / SPLIT, mirror.directory)
    assert WiderFace().locate_label_file("val").is_file()


def test_dataset_directory_has_priority_over_the_cache(cache, tmp_path):
    write_wider(cache / "wider_face", train={"cached.jpg": []})
    assert WiderFace().read_samples("train")[0].name == "cached.jpg"
    write_wider(tmp_path / "dataset" / "wider_face", train={"local.jpg": []})
    assert WiderFace().read_samples("train")[0].name == "local.jpg"


@pytest.mark.parametrize("mode", [0o755, 0o555], ids=["writable", "read-only"])
def test_archives_of_the_user_are_extracted_and_kept(mode, archives, mirror):
    before = read_directory_contents(archives)
    archives.chmod(mode)
    train, val = WiderFace(archives, download=False).read_splits()
    assert train[0].path.is_file() and val[0].boxes.tolist() == [[3, 4, 33, 34]]
    assert before.items() <= read_directory_contents(archives).items() and mirror.requested_names == []
    assert (read_directory_contents(archives) == before) == (mode == 0o555)


def test_a_damaged_archive_leaves_no_directory(archives):
    content = bytearray((archives / "WIDER_val.zip").read_bytes())
    content[len(content) // 2] ^= 0xFF
    (archives / "WIDER_val.zip").write_bytes(content)
    with pytest.raises(FacetrainError, match=r"WIDER_val\.zip is damaged"):
        WiderFace(archives).read_splits()
    assert not list(archives.glob("*WIDER_val")) and not list(archives.glob(".*.part"))


def test_a_wrong_root_is_rejected_and_starts_no_download(mirror, tmp_path):
    with pytest.raises(FacetrainError, match="is not a directory"):
        WiderFace(tmp_path / "typo")
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "labels.json").touch()
    with pytest.raises(FacetrainError, match="does not look like wider_face"):
        WiderFace(tmp_path / "images").read_splits()
    with pytest.raises(FacetrainError, match=r"downloading is off.*data=demo"):
        WiderFace(download=False).read_splits()
    assert mirror.requested_names == []


def test_only_the_subset_lists_are_downloaded(mini, root_without_subsets, mirror):
    shutil.copytree(mini / "eval_tools" / "ground_truth", mirror.directory, dirs_exist_ok=True)
    assert WiderBenchmark.open(root_without_subsets, images=True).subsets == ["easy", "medium", "hard"]
    assert mirror.requested_names == [remote.name for remote in SUBSETS.values()]
    assert len(list(root_without_subsets.iterdir())) == len(wider.PARTS)


def test_the_evaluation_kit_is_read_from_its_zip(mini, root_without_subsets, mirror):
    shutil.make_archive(root_without_subsets / "eval_tools", "zip", mini, "eval_tools")
    assert WiderBenchmark.open(root_without_subsets, images=True).subsets == ["easy", "medium", "hard"]
    assert mirror.requested_names == []


def test_offline_the_ap_has_another_name_and_a_note_names_the_missing_files(root_without_subsets, cache):
    benchmark = WiderBenchmark.open(root_without_subsets, images=True)
    assert benchmark.subsets == ["ap_all"]
    assert "wider_{easy,medium,hard}_val.mat" in benchmark.notes[0]


def test_the_download_command_extracts_fddb_into_the_root(data, mirror, command, monkeypatch, tmp_path):
    for part, members in (("FDDB-folds", ["FDDB-folds"]), ("originalPics", ["2002", "2003"])):
        monkeypatch.setitem(fddb.PARTS, part, replace(fddb.PARTS[part], checksums=()))
        with tarfile.open(mirror.directory / fddb.PARTS[part].name, "w:gz", compresslevel=1) as archive:
            for member in members:
                archive.add(data / "mini" / "fddb" / member, member)
    assert "290 images" in command("download", "fddb", "--root", tmp_path / "fddb").out
    assert all(sample.path.is_file() for sample in fddb.FDDB(tmp_path / "fddb", download=False).read_samples())
