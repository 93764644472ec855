"""MiMo-V2.5's audio encoder: a causal encoder, residual codes, and a transformer over groups of four."""

import re
from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mtmd.checkpoint.formats.interface import Checkpoint, CheckpointFormat, Settings
from mtmd.checkpoint.formats.location import Location
from mtmd.checkpoint.formats.repository import Repository, SubdirectoryRepository
from mtmd.checkpoint.formats.safetensors_reader import SafetensorsCheckpoint
from mtmd.checkpoint.formats.weight_map import TensorMapping, WeightMap
from mtmd.config import MOST_BLOCKS
from mtmd.layers.vision_rope import Rope1d
from mtmd.models.families import whisper
from mtmd.models.families.family import AudioEncoderSpec, AudioFamily
from mtmd.models.families.settings_table import Count, Setting, SettingsReader, SettingsTable
from mtmd.models.vision.audio_stems import CausalAudioStem
from mtmd.preprocess.sound import MimoMel
from mtmd.projectors.codes import GROUP, CodesHead

START, END = "<|mimo_audio_start|>", "<|mimo_audio_end|>"
TOKENS_PER_SECOND = 6.25
_SUBDIR, _LOCAL = "audio_tokenizer", "audio_encoder.input_local_transformer"
_BLOCK, _LAYER = "projector.blocks.{}", f"{_LOCAL}.layers.{{}}"
_STACKS = {
    "encoder.codebooks": re.compile(r"encoder\.quantizer\.vq\.layers\.(\d+)\._codebook\.embed"),
    "audio_encoder.tables": re.compile(r"speech_embeddings\.(\d+)\.weight"),
}
_WEIGHTS = WeightMap(
    whisper.map_tower_tensors("encoder")
    | {
        f"{_BLOCK}.attn.qkv": TensorMapping(
            tuple(f"{_LAYER}.self_attn.{part}_proj" for part in "qkv"),
            tuple(f"mm.a.local_blk.{{}}.attn_{part}" for part in "qkv"),
        ),
        f"{_BLOCK}.norm1": TensorMapping(f"{_LAYER}.input_layernorm", "mm.a.local_blk.{}.ln1"),
        f"{_BLOCK}.attn.proj": TensorMapping(f"{_LAYER}.self_attn.o_proj", "mm.a.local_blk.{}.attn_out"),
        f"{_BLOCK}.norm2": TensorMapping(f"{_LAYER}.post_attention_layernorm", "mm.a.local_blk.{}.ln2"),
        f"{_BLOCK}.mlp.gate": TensorMapping(f"{_LAYER}.mlp.gate_proj", "mm.a.local_blk.{}.ffn_gate"),
        f"{_BLOCK}.mlp.up": TensorMapping(f"{_LAYER}.mlp.up_proj", "mm.a.local_blk.{}.ffn_up"),
        f"{_BLOCK}.mlp.down": TensorMapping(f"{_LAYER}.mlp.down_proj", "mm.a.local_blk.{}.ffn_down"),
        "projector.halve": TensorMapping("encoder.down_sample_layer.0", "a.downsample.conv"),
        "projector.halve_norm": TensorMapping("encoder.down_sample_norm", "a.downsample.norm"),
        "projector.codebooks": TensorMapping("encoder.codebooks", "a.rvq.codebook.weight"),
        "projector.tables": TensorMapping("audio_encoder.tables", "mm.a.code_embd.weight"),
        "projector.norm": TensorMapping(f"{_LOCAL}.norm", "mm.a.local_norm"),
        "projector.up": TensorMapping("audio_encoder.projection.mlp.0", "mm.a.mlp.1"),
        "projector.down": TensorMapping("audio_encoder.projection.mlp.2", "mm.a.mlp.2"),
    },
    ignored=("encoder.quantizer.", "embed_tokens", "inv_freq"),
)


class _CombinedCheckpoint:
    """Joins the main checkpoint and the encoder's subdirectory, stacking codebooks and tables as in GGUF."""

    format: CheckpointFormat = "safetensors"

    def __init__(self, repository: Repository) -> None:
        self._main = main = SafetensorsCheckpoint(repository, ("audio_encoder.", "speech_embeddings."))
        encoder = SafetensorsCheckpoint(SubdirectoryRepository(repository, _SUBDIR), ("encoder.",))
        self._owners = {name: checkpoint for checkpoint in (main, encoder) for name in checkpoint.names}
        self._stacks = {
            stack: sorted(filter(pattern.fullmatch, self._owners), key=lambda name: (len(name), name))
            for stack, pattern in _STACKS.items()
        }
        self.names = [*self._owners, *self._stacks]
        sizes = [self.get_shape(name)[0] for name in self._stacks["encoder.codebooks"]]
        self.settings = Settings.from_tree(
            {
                "audio_config": (main.settings.tree or {}).get("audio_config"),
                _SUBDIR: encoder.settings.tree,
                "sizes": sizes,
            }
        )

    def get_shape(self, name: str) -> tuple[int, ...]:
        if members := self._stacks.get(name):
            return len(members), *max(map(self.get_shape, members))
        return self._get_owner(name).get_shape(name)

    def get_stored_dtype(self, name: str) -> str:
        return self._get_owner(first := (self._stacks.get(name) or [name])[0]).get_stored_dtype(first)

    def read(self, name: str) -> Tensor:
        if members := self._stacks.get(name):
            return pad_sequence([self.read(member).float() for member in members], batch_first=True)
        return self._get_owner(name).read(name)

    def _get_owner(self, name: str) -> Checkpoint:
        return self._owners.get(name, self._main)


def _find_checkpoint(location: Location, checkpoint: Checkpoint) -> Callable[[], Checkpoint] | None:
    if checkpoint.format == "gguf":
        is_present = checkpoint.settings.get("clip.audio.projector_type", default=None) == "mimo_audio"
        return (lambda: checkpoint) if is_present else None
    is_present = any(file.partition("/")[0] == _SUBDIR for file in location.repository.files)
    return partial(_CombinedCheckpoint, location.repository) if is_present else None


def _read_windowed_blocks(s: SettingsReader) -> tuple[int, ...]:
    if s.checkpoint.format == "gguf":
        return tuple(index for index, mode in enumerate(s.get_list("stored_modes")) if mode == 0)
    period = s["swa_per_block"] if s["is_hybrid"] else 1
    return tuple(index for index in range(s["depth"]) if index % period < period - 1)


def _read_left_context(s: SettingsReader) -> object:
    declared = s.get_stored("looks_back")
    return declared[0] if isinstance(declared, tuple) and declared else declared


SETTINGS = SettingsTable(
    whisper.TOWER,
    supported={
        "audio_config.group_size": GROUP,
        "audio_config.input_full_attention": True,
        "clip.audio.local_group_size": GROUP,
        f"{_SUBDIR}.sampling_rate": MimoMel.rate,
        f"{_SUBDIR}.hop_length": MimoMel.hop,
        f"{_SUBDIR}.nfft": MimoMel.fft_size,
        f"{_SUBDIR}.encoder_causal": True,
    },
    tensors=_WEIGHTS,
    sizing=MimoMel,
    rows_a_token=2 * GROUP,
    stem=CausalAudioStem,
    sound_positions=Setting(read=None),
    depth=Setting(f"{_SUBDIR}.encoder_layers"),
    heads=Setting(f"{_SUBDIR}.encoder_attention_heads"),
    stored_modes=Setting(gguf="clip.audio.wa_pattern_mode"),
    is_hybrid=Setting(f"{_SUBDIR}.hybrid_attention", default=False),
    swa_per_block=Count(f"{_SUBDIR}.swa_per_block", default=1),
    windowed_blocks=_read_windowed_blocks,
    looks_back=Setting(
        f"{_SUBDIR}.encoder_attn_window_size", "clip.audio.window_size", read=_read_left_context
    ),
    skip_layer=Count(f"{_SUBDIR}.encoder_skip_layer_id", default=3),
    skip_from=lambda s: s["skip_layer"] - 1,
    rope=Rope1d,
    rotary_base=Setting(f"{_SUBDIR}.rope_theta", default=10000.0),
    head=CodesHead,
    codebook_sizes=Setting("sizes", "clip.audio.rvq.codebook_size"),
    table_rows=lambda s: s.get_shape("projector.tables")[-2],
    group_depth=Setting(
        "audio_config.input_local_layers", "clip.audio.local_block_count", max_value=MOST_BLOCKS
    ),
    group_width=lambda s: s.count_rows("projector.norm.weight"),
    group_ffn_width=lambda s: s.count_rows("projector.blocks.0.mlp.up.weight"),
    group_heads=Count("audio_config.input_local_attn_heads", default=lambda s: s["heads"]),
    group_rotary_base=Setting("audio_config.rope_theta", default=640000.0),
    projector_width=lambda s: s.count_rows("projector.up.weight"),
)

FAMILY = AudioFamily(
    name="mimo_audio",
    model_types=(),
    projector_type="mimo_audio",
    settings=SETTINGS,
    prefixes=("encoder.", "audio_encoder."),
    placeholder=f"{START}<|audio_pad|>{END}",
    pad="<|audio_pad|>",
    prompt=lambda layout: [START, layout.tokens, END],
)
ENCODER_SPEC = AudioEncoderSpec(FAMILY, MimoMel(mel_bins=128, rows_a_token=2 * GROUP), _find_checkpoint)
