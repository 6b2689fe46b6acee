import json
from pathlib import Path

import pytest

from weightsmith.reports.walk import walk


def fill(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, **options):
    return [Path(entry.path).relative_to(root).as_posix() for entry in walk([root], **options)]


def test_weight_files_are_found_in_name_order_and_others_passed_over(tmp_path):
    fill(tmp_path, "b.CKPT", "a/x.gguf", "a/x.png", "a/._x.gguf", ".git/y.bin", "c.pth.tar", "d.tar")
    assert found(tmp_path) == ["a/x.gguf", "b.CKPT", "c.pth.tar"]


def test_a_sharded_model_is_one_entry(tmp_path):
    fill(tmp_path, "a-00001-of-00002.bin", "a-00002-of-00002.bin", "b-00002-of-00003.safetensors", "one.bin")
    (tmp_path / "c.bin.index.json").write_text(json.dumps({"weight_map": {"w": "one.bin"}}))
    assert found(tmp_path) == ["a-00001-of-00002.bin", "b-00002-of-00003.safetensors", "c.bin.index.json"]
    assert [len(entry.shards) for entry in walk([tmp_path])] == [2, 3, 1]


def test_a_pipeline_is_one_entry_unless_its_parts_are_asked_for(tmp_path):
    fill(tmp_path, "p/model_index.json", "p/unet/model.safetensors", "p/single.safetensors")
    assert found(tmp_path) == ["p", "p/single.safetensors"]
    assert found(tmp_path, into_pipelines=True) == ["p", "p/single.safetensors", "p/unet/model.safetensors"]


def test_links_list_nothing_twice_and_a_dead_one_is_reported(tmp_path):
    fill(tmp_path, "real/a.pt")
    try:
        for name, target in {"also": "real", "real/up": ".", "b.pt": "real/a.pt", "dead.pt": "gone"}.items():
            (tmp_path / name).symlink_to(tmp_path / target)
    except OSError:
        pytest.skip("this account may not make links")
    assert found(tmp_path) == ["real/a.pt", "dead.pt"]
    assert "leads nowhere" in list(walk([tmp_path]))[-1].error.problem
