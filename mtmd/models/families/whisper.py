"""Whisper's encoder, standalone and as the audio encoder of other models."""

from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import MOST_BLOCKS, Mode, TowerConfig
from mtmd.models.families.family import AudioFamily
from mtmd.models.families.settings_table import Count, Setting, SettingsTable
from mtmd.models.vision.audio_stems import AudioStem
from mtmd.preprocess.sound import SoundPreprocessing, WhisperMel
from mtmd.projectors.stacking import RowsHead


def map_block_tensors(prefix: str, root: str) -> dict[str, TensorMapping]:
    """Map the blocks under `root` to `prefix`. The encoder and the decoder use the same names."""
    block, layer = f"{prefix}.blocks.{{}}", f"{root}.layers.{{}}"
    return {
        f"{block}.attn.qkv": TensorMapping(
            tuple(f"{layer}.self_attn.{part}_proj" for part in "qkv"),
            tuple(f"a.blk.{{}}.attn_{part}" for part in "qkv"),
        ),
        f"{block}.norm1": TensorMapping(f"{layer}.self_attn_layer_norm", "a.blk.{}.ln1"),
        f"{block}.attn.q_bias": TensorMapping(f"{layer}.self_attn.q_proj.bias", "a.blk.{}.attn_q.bias"),
        f"{block}.attn.v_bias": TensorMapping(f"{layer}.self_attn.v_proj.bias", "a.blk.{}.attn_v.bias"),
        f"{block}.attn.proj": TensorMapping(f"{layer}.self_attn.out_proj", "a.blk.{}.attn_out"),
        f"{block}.norm2": TensorMapping(f"{layer}.final_layer_norm", "a.blk.{}.ln2"),
        f"{block}.mlp.up": TensorMapping(f"{layer}.fc1", "a.blk.{}.ffn_up"),
        f"{block}.mlp.down": TensorMapping(f"{layer}.fc2", "a.blk.{}.ffn_down"),
        f"{prefix}.norm": TensorMapping(f"{root}.layer_norm", "a.post_ln"),
    }


def map_tower_tensors(root: str) -> dict[str, TensorMapping]:
    return map_block_tensors("tower", root) | {
        **{f"tower.stem.conv{n}": TensorMapping(f"{root}.conv{n}", f"a.conv1d.{n}") for n in (1, 2)},
        "tower.stem.positions": TensorMapping(f"{root}.embed_positions.weight", "a.position_embd.weight"),
    }


def _get_keys(*names: str) -> tuple[str, ...]:
    return tuple(f"{group}{name}" for group in ("audio_config.", "audio_tokenizer.", "") for name in names)


TOWER = SettingsTable(
    supported={
        **dict.fromkeys(_get_keys("activation_function"), "gelu"),
        "preprocessor.sampling_rate": WhisperMel.rate,
        "preprocessor.hop_length": WhisperMel.hop,
        "preprocessor.n_fft": WhisperMel.fft_size,
    },
    preprocessing=SoundPreprocessing,
    sizing=WhisperMel,
    mel_bins=Count(_get_keys("num_mel_bins", "n_mels"), "clip.audio.num_mel_bins"),
    tower=TowerConfig,
    stem=AudioStem,
    sound_positions=WhisperMel.window_spectra // 2,
    depth=Setting(
        ("audio_config.num_hidden_layers", *_get_keys("encoder_layers")),
        "clip.audio.block_count",
        32,
        max_value=MOST_BLOCKS,
    ),
    modes=lambda s: (Mode.FULL.value,) * s["depth"],
    width=lambda s: s.count_rows("tower.stem.conv1.weight"),
    ffn_width=lambda s: s.count_rows("tower.blocks.0.mlp.up.weight"),
    heads=Count(
        ("audio_config.num_attention_heads", *_get_keys("encoder_attention_heads")),
        "clip.audio.attention.head_count",
        lambda s: s["width"] // 64,
    ),
    kv_heads=lambda s: s["heads"],
    head_size=lambda s: s["width"] // s["heads"],
    norm="layer",
    eps=1e-5,
    activation="gelu",
    qkv_bias=False,
    query_value_bias=True,
    final_norm=True,
    out_width=lambda s: s.count_rows("projector.down.weight"),
)
_WEIGHTS = WeightMap(map_tower_tensors("model.encoder"), aliases=(("model.", ""),))

FAMILY = AudioFamily(
    name="whisper",
    model_types=("whisper",),
    projector_type="whisper",
    settings=SettingsTable(
        TOWER,
        defaults={"mel_bins": 80},
        tensors=_WEIGHTS,
        padding="cut",
        head=RowsHead,
        out_width=lambda s: s["width"],
    ),
    prefixes=("encoder.",),
    placeholder="<|audio|>",
    pad="<|audio|>",
    prompt=lambda layout: [layout.tokens],
)
