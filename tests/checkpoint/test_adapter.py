"""Adapter settings, against PEFT's own merge."""

import json

import pytest
import torch

import mtmd
from mtmd.checkpoint.formats.location import open_adapter
from tests.checkpoint.helpers import save_random_adapter
from tests.support import needs

pytestmark = needs("peft")


def update_settings(adapter_directory, settings):
    path = adapter_directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def assert_merge_matches_peft(base, adapter_directory, **settings):
    expected = save_random_adapter(base, adapter_directory, **settings).state_dict()
    adapter = open_adapter(adapter_directory)
    actual = {name: adapter.merge(name, weight) for name, weight in base.state_dict().items()}
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:.*did not match any")
@pytest.mark.parametrize(
    "settings",
    [
        {"alpha_pattern": {"^model.text_model.layers.0.self_attn.q_proj": 40}},
        {"alpha_pattern": {r"^model\.vision_model\..*": 40, "q_proj": 9}},
        {"alpha_pattern": {r"base_model\..*": 40, "proj": 9}},
        {"rank_pattern": {"^model.text_model.*": 4}, "alpha_pattern": {"^model.*": 9}, "use_rslora": True},
        {"target_modules": ["embed_tokens"], "use_dora": True},
        *({"init_lora_weights": name} for name in (False, "gaussian", "orthogonal", "mica", "nora")),
    ],
    ids=str,
)
def test_merge_matches_peft(tiny, tmp_path, settings):
    assert_merge_matches_peft(tiny("smolvlm")[1], tmp_path, **{"target_modules": ["q_proj"]} | settings)


def test_anchored_pattern_matches_mtmd_module_names(tiny, tmp_path):
    model = mtmd.load_model(tiny("smolvlm")[0])
    assert_merge_matches_peft(model, tmp_path, target_modules=["qkv"], alpha_pattern={"^tower.blocks.0.*": 9})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("init_lora_weights", name) for name in ("astra", "pissa_niter_4", "OLoRA", "future")),
        ("kasa_config", {}),
        ("arrow_config", {"top_k": 3}),
        ("lora_bias", True),
        ("use_future_variant", True),
        ("future_scale", 0),
    ],
)
def test_unsupported_setting_is_rejected_by_name(tiny, tmp_path, key, value):
    source, base = tiny("smolvlm")
    save_random_adapter(base, tmp_path, target_modules=["q_proj"])
    update_settings(tmp_path, {key: value})
    with pytest.raises(mtmd.CheckpointError, match=f"{key}={value!r}"):
        mtmd.load(source, lora=tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{"future_config": None}, {"use_future_variant": False}, {"corda_config": {"corda_method": "ipm"}}],
    ids=str,
)
def test_inactive_setting_is_accepted(tiny, tmp_path, settings):
    save_random_adapter(tiny("smolvlm")[1], tmp_path, target_modules=["q_proj"])
    update_settings(tmp_path, settings)
    assert open_adapter(tmp_path).targets
