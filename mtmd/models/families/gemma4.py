"""Gemma 4: four norms a block, norms on queries, keys and values, GeGLU, and a 3 x 3 pool."""

from dataclasses import dataclass, replace

from torch import Tensor

from mtmd.checkpoint.formats.interface import CheckpointFormat
from mtmd.checkpoint.formats.weight_map import SPLIT_QKV, TensorMapping, WeightMap
from mtmd.config import Config, FrameSampler, Preprocessing
from mtmd.errors import CheckpointError
from mtmd.layers.vision_rope import Rope2d
from mtmd.media.timeline import Timeline
from mtmd.models.families.common import COMMON, SCALE_FACTOR
from mtmd.models.families.family import VlmFamily, format_timestamp
from mtmd.models.families.kimivl import build_qkv_order
from mtmd.models.families.settings_table import Setting, SettingsReader, SettingsTable
from mtmd.models.vision.stems import AxisStem
from mtmd.preprocess.fixed import Fill
from mtmd.projectors.averaging import AveragingHead
from mtmd.types import Layout, Size, VideoFrames

_DEFAULT_SOFT_TOKENS = 280
_THETA = "vision_config.rope_parameters.rope_theta"
_TOWER, _BLOCK = "model.vision_tower", "tower.blocks.{}"
_LAYER = f"{_TOWER}.encoder.layers.{{}}"
_TENSORS = {
    "tower.stem.conv": TensorMapping(
        f"{_TOWER}.patch_embedder.input_proj", "v.patch_embd", einops_pattern="d c 1 y x -> d (y x c)"
    ),
    "tower.stem.axis_positions": TensorMapping(
        f"{_TOWER}.patch_embedder.position_embedding_table", "v.position_embd.weight"
    ),
    f"{_BLOCK}.norm1": TensorMapping(f"{_LAYER}.input_layernorm", "v.blk.{}.ln1"),
    f"{_BLOCK}.scale1": TensorMapping(f"{_LAYER}.post_attention_layernorm", "v.blk.{}.attn_post_norm"),
    f"{_BLOCK}.norm2": TensorMapping(f"{_LAYER}.pre_feedforward_layernorm", "v.blk.{}.ln2"),
    f"{_BLOCK}.scale2": TensorMapping(f"{_LAYER}.post_feedforward_layernorm", "v.blk.{}.ffn_post_norm"),
    "projector.offset": TensorMapping(f"{_TOWER}.std_bias", "v.std_bias"),
    "projector.factor": TensorMapping(f"{_TOWER}.std_scale", "v.std_scale"),
    "projector.down": TensorMapping("model.embed_vision.embedding_projection", "mm.input_projection"),
}
_LINEAR = {
    **{f"attn.qkv.{index}": (f"self_attn.{part}_proj", f"attn_{part}") for index, part in enumerate("qkv")},
    "attn.proj": ("self_attn.o_proj", "attn_out"),
    **{f"mlp.{part}": (f"mlp.{part}_proj", f"ffn_{part}") for part in ("gate", "up", "down")},
}


def _build_weight_map(*, clamps: bool, order: Tensor | None = None, head_size: int = 0) -> WeightMap:
    """`order` permutes the QKV rows, for heads whose RoPE pairs are stored in another layout."""

    def get_row_order(count: int | None) -> dict[CheckpointFormat, Tensor]:
        return {} if order is None else {"safetensors": order[:count], "gguf": order[:count]}

    tensors = dict(_TENSORS)
    for part in "qk":
        names = f"{_LAYER}.self_attn.{part}_norm", f"v.blk.{{}}.attn_{part}_norm"
        tensors[f"{_BLOCK}.attn.{part}_norm"] = TensorMapping(*names, row_order=get_row_order(head_size))
    for path, (hf_name, gguf_name) in _LINEAR.items():
        hf_name, gguf_name = f"{_LAYER}.{hf_name}", f"v.blk.{{}}.{gguf_name}"
        rotated = get_row_order(len(order) // 3) if order is not None and path[-2:] in (".0", ".1") else {}
        name = path.split(".")[1]
        layer = f"{_BLOCK}.{path.replace(name, name + '_clamped' * clamps)}"
        tensors[f"{layer}.linear.{name}" if clamps else layer] = TensorMapping(
            f"{hf_name}.linear", gguf_name, row_order=rotated
        )
        for bound in ("input_min", "input_max", "output_min", "output_max"):
            tensors[f"{layer}.{bound}"] = TensorMapping(
                f"{hf_name}.{bound}", f"{gguf_name}.{bound}", einops_pattern="1 ->"
            )
    fused = tuple(f"{_LAYER}.self_attn.{part}_proj.linear" for part in "qkv")
    tensors[f"{_BLOCK}.attn.qkv"] = TensorMapping(fused, SPLIT_QKV, row_order=get_row_order(None))
    return WeightMap(tensors)


def build_weight_map(config: Config) -> WeightMap:
    order = build_qkv_order(config, "side half frequency")
    return _build_weight_map(clamps=config.tower.clamps, order=order, head_size=config.tower.head_size)


@dataclass(frozen=True, kw_only=True)
class VideoSampler(FrameSampler):
    """Samples 32 frames from any video, unless the caller passes a frame rate."""

    fps = 1e6
    most_frames = 32
    frame_tokens: int

    def choose(self, timeline: Timeline, fps: float, max_frames: int) -> list[int]:
        return timeline.starts(timeline.count_at(fps, 1, max_frames))

    def plan_step(self, config: Config, source: Size, frames: int, min_tokens: int | None) -> Layout:
        sizing = config.preprocessing.sizing.replace_settings({"soft_tokens": self.frame_tokens})
        return sizing.plan(config, source, min_tokens)


def build_prompt(layout: Layout) -> list[str | int]:
    image: list[str | int] = ["<|image>", layout.main.frame_tokens, "<image|>"]
    if not isinstance(video := layout.main, VideoFrames):
        return image
    times = (f"{' ' * bool(index)}{format_timestamp(t)} " for index, t in enumerate(video.timestamps))
    return [part for time in times for part in (time, *image)]


def _read_axis_table_size(s: SettingsReader) -> int:
    shape = s.get_shape("tower.stem.axis_positions")
    if len(shape) != 3:
        raise CheckpointError(f"position embeddings have shape {list(shape)}; expected one table per axis")
    return shape[1]


def _read_preprocessing(s: SettingsReader) -> Preprocessing:
    """The reference tower maps its input x to 2x - 1. Fold that into the normalization."""
    base = s.build_part(Preprocessing)
    mean = tuple(mean + std / 2 for mean, std in zip(base.image_mean, base.image_std, strict=True))
    return replace(base, image_mean=mean, image_std=tuple(std / 2 for std in base.image_std))


PIXELS = SettingsTable(
    COMMON,
    defaults={"image_mean": None, "image_std": None},
    supported=dict.fromkeys(("preprocessor.do_normalize", "video_preprocessor.do_normalize")),
    do_normalize=Setting("preprocessor.do_normalize", default=False, gguf_default=True, write=True),
    image_mean=lambda s: (s["do_normalize"] and s.get_stored("image_mean")) or (0.0, 0.0, 0.0),
    image_std=lambda s: (s["do_normalize"] and s.get_stored("image_std")) or (1.0, 1.0, 1.0),
    sizing=Fill,
    max_soft_tokens=Setting(
        "preprocessor.max_soft_tokens",
        default=_DEFAULT_SOFT_TOKENS,
        write=lambda s: s["soft_tokens"] or _DEFAULT_SOFT_TOKENS,
    ),
    soft_tokens=Setting(gguf="mtmd.soft_tokens", default=lambda s: s["max_soft_tokens"], gguf_default=0),
    video=VideoSampler,
    frame_tokens=Setting("video_preprocessor.max_soft_tokens", "mtmd.frame_tokens", 70),
)
SETTINGS = SettingsTable(
    PIXELS,
    defaults={"depth": 16, "patch_size": 16, "width": 768, "heads": 12},
    supported={
        "vision_config.hidden_activation": "gelu_pytorch_tanh",
        "vision_config.num_key_value_heads": lambda s: s["heads"],
        _THETA: None,
    },
    tensors=_build_weight_map(clamps=False),
    preprocessing=_read_preprocessing,
    image_mean=Setting(
        write=lambda s: tuple(float(m - sd) for m, sd in zip(s["image_mean"], s["image_std"], strict=True))
    ),
    image_std=Setting(write=lambda s: tuple(2.0 * std for std in s["image_std"])),
    merge_size=Setting("vision_config.pooling_kernel_size", SCALE_FACTOR, 3),
    kv_heads=Setting("vision_config.num_key_value_heads", read=lambda s: s["heads"]),
    head_size=Setting(
        "vision_config.head_dim",
        read=lambda s: s.count_rows("tower.blocks.0.attn.qkv.0.weight") // s["heads"],
    ),
    norm="rms",
    eps=Setting("vision_config.rms_norm_eps", default=1e-6),
    activation="geglu",
    rope=Rope2d,
    rotary_base=Setting(_THETA, default=100.0, saved_as=()),
    stem=AxisStem,
    axis_tables=Setting("vision_config.position_embedding_size", read=_read_axis_table_size),
    clamps=Setting(
        "vision_config.use_clipped_linears", read=lambda s: s.has_tensor("tower.blocks.0.mlp.up.input_min")
    ),
    **dict.fromkeys(("qk_norm", "value_norm", "post_norms"), True),
    **dict.fromkeys(("scales_logits", "qkv_bias", "proj_bias", "mlp_bias"), False),
    head=AveragingHead,
    out_width=lambda s: s.count_rows("projector.down.weight"),
    norm_weights=False,
    standardises=Setting("vision_config.standardize", read=lambda s: s.has_tensor("projector.offset")),
)

FAMILY = VlmFamily(
    name="gemma4",
    model_types=("gemma4",),
    projector_type="gemma4v",
    settings=SETTINGS,
    weights=build_weight_map,
    prefixes=("vision_tower.", "embed_vision."),
    placeholder="<|image|>",
    pad="<|image|>",
    prompt=build_prompt,
    video_as_images=True,
)
