"""The guard under which a runtime's command runs."""

import importlib
import os
import shutil
import sys

import mlx.core as mx
import pytest

from validate_model.worker.compat.write_guard import writing_only_in
from validate_model.worker.protocol import Obstacle

CHANGES = {
    "write": lambda inside, outside: outside.write_text(""),
    "create": lambda inside, outside: os.open(outside.with_name("new"), os.O_CREAT),
    "move in": lambda inside, outside: outside.rename(inside / "taken"),
    "move out": lambda inside, outside: (inside / "own").rename(outside),
    "truncate": lambda inside, outside: os.truncate(outside, 0),
    "hard link": lambda inside, outside: os.link(outside, inside / "link"),
    "through a link": lambda inside, outside: (inside / "to-outside").write_text(""),
    "chmod": lambda inside, outside: outside.chmod(0),
    "remove a tree": lambda inside, outside: shutil.rmtree(outside.parent),
    "save in MLX": lambda inside, outside: mx.save_safetensors(str(outside), {"a": mx.ones(1)}),
}


@pytest.fixture
def inside(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    (folder / "own").write_text("")
    return folder


@pytest.mark.parametrize("folder", ["data", "transformers_modules", "__pycache__"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_outside_the_scratch_folder_is_stopped(change, folder, inside, tmp_path):
    (outside := tmp_path / folder / "kept.safetensors").parent.mkdir()
    outside.write_text("the user's")
    (inside / "to-outside").symlink_to(outside)
    before = outside.stat()
    with pytest.raises(Obstacle, match=folder), writing_only_in(str(inside)):
        CHANGES[change](inside, outside)
    assert (outside.stat(), list(outside.parent.iterdir())) == (before, [outside])


def test_the_scratch_folder_can_be_changed_in_any_way(inside, tmp_path):
    (inside / "to-outside").symlink_to(tmp_path)
    with writing_only_in(str(inside)):
        (inside / "a" / "b").mkdir(parents=True)
        (inside / "own").rename(inside / "a" / "b" / "own")
        shutil.rmtree(inside / "a")
        (inside / "to-outside").unlink()
    assert list(inside.iterdir()) == []


def test_a_module_can_be_imported_wherever_python_keeps_its_bytecode(inside, tmp_path, monkeypatch):
    (tmp_path / "imported_under_guard.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path / "bytecode"))
    with writing_only_in(str(inside)):
        assert importlib.import_module("imported_under_guard").ANSWER == 42
