"""The table that maps a family's settings to and from both checkpoint formats."""

from dataclasses import fields
from types import SimpleNamespace

import pytest

import mtmd
from mtmd.checkpoint.formats.interface import Settings
from mtmd.checkpoint.formats.safetensors_writer import unflatten_settings
from mtmd.models.families import FAMILIES, clip
from mtmd.models.families.settings_table import Setting, SettingsTable
from mtmd.settings import SettingsGroup


def read_config(table, checkpoint_format, values):
    settings = (
        Settings(values) if checkpoint_format == "gguf" else Settings.from_tree(unflatten_settings(values))
    )
    return table.read(SimpleNamespace(format=checkpoint_format, settings=settings), "clip")


def test_entry_inherits_unset_fields():
    table = SettingsTable(clip.SETTINGS, width=Setting(("wide", "broad")))
    assert read_config(table, "safetensors", {}).tower.width == 768
    config = read_config(table, "safetensors", {"broad": 96, "vision_config.hidden_size": 48})
    assert config.tower.width == 96
    assert table.serialize(config, "gguf")["clip.vision.embedding_length"] == 96
    written = table.serialize(config, "safetensors")
    assert written["wide"] == 96
    assert not {"broad", "vision_config.hidden_size"} & written.keys()


def test_json_defaults_do_not_apply_to_gguf():
    stored = clip.SETTINGS.serialize(read_config(clip.SETTINGS, "safetensors", {}), "gguf")
    del stored["clip.vision.image_mean"]
    with pytest.raises(mtmd.CheckpointError, match=r"clip\.vision\.image_mean is missing"):
        read_config(clip.SETTINGS, "gguf", stored)


def test_vision_config_dict_overrides_vision_config():
    values = {"vision_config.num_hidden_layers": 2, "vision_config_dict.hidden_size": 96}
    tower = read_config(clip.SETTINGS, "safetensors", values).tower
    assert tower.width == 96
    assert len(tower.modes) == 12


def collect_field_names(part_class):
    return {field.name for field in fields(part_class)}.union(
        *map(collect_field_names, part_class.__subclasses__())
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_no_entry_is_misspelled(name):
    """An entry without file keys exists to fill a field, so a misspelled name would be ignored."""
    entries = FAMILIES[name].settings.entries
    without_keys = {
        name for name, entry in entries.items() if not (entry.json or entry.gguf or entry.saved_as)
    }
    assert without_keys - collect_field_names(SettingsGroup) <= {"tensors", "has_merger"}
