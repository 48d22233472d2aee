"""The metaworld preset, at its smallest."""

import ctypes.util
import sys

import numpy as np
import pytest

from runlore.train.world_action import metaworld
from runlore.train.world_action.lerobot import DataSet

from training import said, train

has_osmesa = pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="libosmesa6 is not installed")
PRESET = ("--preset", "metaworld")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems render without OSMesa")
def test_a_missing_library_is_named(tmp_path, monkeypatch):
    metaworld._scene.cache_clear()
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.setattr(ctypes.util, "find_library", lambda _: None)
    assert "apt-get install libosmesa6" in said(train("world-action", tmp_path, *PRESET, status=2))


def test_the_preset_is_for_one_kind(tmp_path):
    assert "is for world-action" in said(train("sft", tmp_path, *PRESET, status=2))


@has_osmesa
def test_it_records_every_task_and_trains_on_the_recording(tmp_path):
    settings = {"data.recorded_episodes": 4, "recipe.max_steps": 2, "model.video_loss_weight": 0}
    train("world-action", tmp_path, *PRESET, settings=settings)
    takes = list(DataSet(tmp_path / "metaworld-dataset"))
    assert [take.tasks[0] for take in takes] == list(metaworld.TASKS.values())
    assert {take.states.shape[1] for take in takes} == {4}


@has_osmesa
def test_only_the_cameras_show_where_the_object_is():
    first, second = (dict(metaworld.MetaWorld().reset(seed=seed)[0]) for seed in (0, len(metaworld.TASKS)))
    assert np.allclose(first["observation.state"], second["observation.state"], atol=1e-3)
    assert all(np.any(first[camera] != second[camera]) for camera in metaworld.CAMERAS)
