"""Checkpoints as they are published: sparse configs, quantized text models and split files."""

import json
import re
import shutil
import string
import subprocess
import sys
from unittest.mock import patch

import gguf
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import mtmd
from mtmd.checkpoint.formats.interface import Settings
from mtmd.models.families import VLM_FAMILIES
from mtmd.models.families.family import AudioFamily
from tests.support import (
    ROCKET,
    TALL,
    WIDE,
    build_prompt_tokens,
    force_tokens,
    needs,
    noise,
    record_batch_sizes,
    relative_error,
    rewrite_gguf,
)
from tests.tools import make_mimo_text, oracle, tiny_ggufs, tiny_models
from tests.tools.converter import with_settings

BACKENDS = ["transformers", pytest.param("llama.cpp", marks=needs("llama_cpp"))]
PROCESSORS = {
    "qwen": "Qwen2VLImageProcessorPil",
    "idef": "Idefics3ImageProcessorPil",
    "smol": "SmolVLMImageProcessorPil",
    "padd": "PaddleOCRVLImageProcessorPil",
    "glm": "Glm4vImageProcessorPil",
    "gemma3": "Gemma3ImageProcessorPil",
    "gemma4": "Gemma4ImageProcessorPil",
    "mistral3": "PixtralImageProcessorPil",
    "llava": "CLIPImageProcessorPil",
    "minimax": "CLIPImageProcessorPil",  # its own needs torchvision, and has CLIP's statistics
    "minicpm": "MiniCPMV4_6ImageProcessorPil",
    "lighton": "PixtralImageProcessorPil",
    "internvl": "GotOcr2ImageProcessorPil",
    "hunyuan": "HunYuanVLImageProcessorPil",
}
# Kimi's processor class needs torchvision, so these values are copied from its source.
KIMI_PROCESSOR = tiny_models.HALF | {"max_patches": 16384, "size": {"max_height": 512}, "resample": 3}
TEMPLATE = tiny_models.template(tiny_models.QWEN_PICTURE)


class ShapeOnlyCheckpoint:
    """A checkpoint with a model's config and tensor shapes but no weights, so that it can be any size."""

    format = "safetensors"

    def __init__(self, tree, model):
        from transformers.core_model_loading import revert_weight_conversion

        self.settings = Settings.from_tree(json.loads(json.dumps(tree)))
        self.names = revert_weight_conversion(
            model, {k: v for k, v in model.state_dict().items() if re.search("vis|projector|merger", k)}
        )

    def get_shape(self, name):
        return tuple(self.names[name].shape)


@pytest.mark.parametrize(
    "model_type",
    [
        k
        for f in VLM_FAMILIES.values()
        for k in f.model_types
        if not isinstance(f, AudioFamily)
        if k in transformers.CONFIG_MAPPING and k != "deepseek_ocr2"  # its defaults are not a valid model
    ],
)
def test_empty_config_uses_transformers_defaults(model_type):
    """Idefics3's default image is 7 patches per side, which its default scale factor does not divide."""
    changes = {"scale_factor": 1} if model_type in ("idefics3", "smolvlm") else {}
    changes |= {"mm_tokens_per_image": 49} if model_type == "gemma3" else {}  # likewise Gemma 3's pooling
    changes |= (
        {"image_grid_pinpoints": [[224, 448]]} if model_type == "llava_next" else {}
    )  # likewise its pinpoints
    declared = {"vision_config": {}} | (
        {"text_config": {}} if model_type in ("mistral3", "lighton_ocr") else {}
    )
    config = transformers.AutoConfig.for_model(model_type, **changes, **declared)
    known = (
        getattr(transformers, name)() for start, name in PROCESSORS.items() if model_type.startswith(start)
    )
    processor = next((candidate.to_dict() for candidate in known), KIMI_PROCESSOR)
    processor |= {"size": {"shortest_edge": 3136, "longest_edge": 451584}} if "minimax" in model_type else {}
    processor |= {"resample": 2} if "lfm2" in model_type else {}
    full = config.to_dict() | {"preprocessor": processor}
    bare = {"model_type": model_type, "vision_config": {}, "preprocessor": {}} | changes
    config.text_config.num_hidden_layers = 0
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    [family] = [family for family in VLM_FAMILIES.values() if model_type in family.model_types]
    assert (
        family.read_config(ShapeOnlyCheckpoint(bare, model)).rounded()
        == family.read_config(ShapeOnlyCheckpoint(full, model)).rounded()
    )


def remove_keys(directory, file, *keys, group=None):
    content = json.loads((directory / file).read_text())
    for key in keys:
        del (content[group] if group else content)[key]
    (directory / file).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mimovl", ["spatial_merge_size", "temporal_patch_size"]),
        (
            "qwen25vl",
            ["patch_size", "spatial_merge_size", "temporal_patch_size", "window_size", "hidden_act"],
        ),
        ("qwen35", ["patch_size", "spatial_merge_size", "deepstack_visual_indexes"]),
        ("kimivl", ["patch_size", "merge_kernel_size"]),
    ],
)
def test_omitted_default_keys_give_equal_embeddings(source, tmp_path, name, keys):
    remove_keys(shutil.copytree(source(name), tmp_path / "a"), "config.json", *keys, group="vision_config")
    assert mtmd.load(tmp_path / "a").encode(TALL).values.equal(mtmd.load(source(name)).encode(TALL).values)


@pytest.mark.parametrize("resample", range(6))
def test_resample_is_read_and_exported(tiny, tmp_path, resample):
    directory = shutil.copytree(tiny("qwen25vl")[0], tmp_path / "a")
    (directory / "preprocessor_config.json").write_text(
        json.dumps(tiny_models.QWEN25_PIXELS | {"resample": resample})
    )
    image = mtmd.read_image(ROCKET)
    expected = transformers.Qwen2VLImageProcessorPil.from_pretrained(directory)(image, return_tensors="pt")
    mtmd.load(directory).save_gguf(tmp_path / "a.gguf")
    for encoder in map(mtmd.load, (directory, tmp_path / "a.gguf")):
        error = oracle.pixel_values(encoder.preprocess(image), encoder.config) - expected.pixel_values
        assert (error.abs() * 255 * 0.28).max() < 2.2


def copy_with_settings(directory, target, file, **settings):
    with tiny_models.editing(shutil.copytree(directory, target), file) as stored:
        stored |= settings
    return target


def test_tiling_settings_are_applied_or_rejected(tiny, tmp_path):
    internvl, pixels = tiny("internvl")[0], "preprocessor_config.json"
    untiled = mtmd.load(copy_with_settings(internvl, tmp_path / "a", "config.json", dynamic_image_size=False))
    assert untiled.count_tokens(ROCKET) == untiled.encode(ROCKET).layout.main.frame_tokens
    assert untiled.count_tokens(ROCKET) < mtmd.load(internvl).count_tokens(ROCKET)
    with pytest.raises(mtmd.CheckpointError, match="force_image_size is 224"):
        mtmd.load(copy_with_settings(internvl, tmp_path / "b", "config.json", force_image_size=224))
    with pytest.raises(mtmd.CheckpointError, match="use_image_id is False"):
        mtmd.load(copy_with_settings(tiny("minicpm")[0], tmp_path / "c", pixels, use_image_id=False))


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("qwen3vl", "video_preprocessor", {"do_normalize": False}),
        ("qwen3vl", "video_preprocessor", {"do_rescale": False}),
        ("mistral3", "preprocessor", {"do_center_crop": True}),
        ("siglip", "preprocessor", {"do_center_crop": True, "crop_size": 7}),
    ],
)
def test_unsupported_processor_option_is_rejected(tiny, tmp_path, name, file, settings):
    with pytest.raises(mtmd.CheckpointError, match=rf": {file}\.{next(iter(settings))} is"):
        mtmd.load(copy_with_settings(tiny(name)[0], tmp_path / "a", f"{file}_config.json", **settings))


def test_do_resize_false_keeps_aligned_sizes_and_rejects_others(tiny, tmp_path):
    source, aligned, unaligned = tiny("qwen25vl")[0], noise(112, 84), noise(100, 84)
    directory = copy_with_settings(source, tmp_path / "a", "preprocessor_config.json", do_resize=False)
    reference = transformers.Qwen2VLImageProcessorPil.from_pretrained(directory)
    with pytest.raises(ValueError, match="reshape"):
        reference(unaligned)
    mtmd.load(directory).save_gguf(tmp_path / "a.gguf")
    mtmd.load_model(tmp_path / "a.gguf").save(tmp_path / "b")
    for encoder in map(mtmd.load, (directory, tmp_path / "a.gguf", tmp_path / "b")):
        actual = oracle.pixel_values(encoder.preprocess(aligned), encoder.config)
        assert relative_error(actual, reference(aligned, return_tensors="pt").pixel_values) < 1e-6
        for media in (unaligned, mtmd.Video([unaligned] * 2)):
            with pytest.raises(mtmd.MediaError, match="do_resize is false"):
                encoder.encode(media)
    resizing = mtmd.load(directory, overrides={"do_resize": True})
    assert resizing.encode(unaligned).values.equal(mtmd.load(source).encode(unaligned).values)


def test_internvl_tiles_regardless_of_do_resize(tiny, tmp_path):
    directory = copy_with_settings(
        tiny("internvl")[0], tmp_path / "a", "preprocessor_config.json", do_resize=False
    )
    reference = transformers.GotOcr2ImageProcessorPil.from_pretrained(directory)
    tiles = reference(mtmd.read_image(ROCKET), crop_to_patches=True).pixel_values
    actual = mtmd.load(directory).encode(ROCKET)
    assert len(actual) == len(tiles) * actual.layout.main.frame_tokens


def export_like_llama_cpp(directory, target, settings=None):
    """Export a tower without the keys that only mtmd writes."""
    mtmd.load(directory).save_gguf(actual := target.with_suffix(".ours"), type="f32")
    mtmd_only_keys = [key for key in gguf.GGUFReader(actual).fields if re.search("^mtmd|_pixels$", key)]
    return rewrite_gguf(actual, target, dict.fromkeys(mtmd_only_keys) | (settings or {}))


@pytest.mark.parametrize(
    ("name", "side"), [("Kimi-VL-A3B-Thinking-2506", 1792), ("Kimi-VL-A3B-Thinking", 896), ("a25061", 896)]
)
def test_kimi_gguf_infers_max_size_from_release_name(tiny, tmp_path, name, side):
    written = gguf.Metadata.load(model_path=tmp_path / name).name or name
    path = export_like_llama_cpp(tiny("kimivl")[0], tmp_path / "a.gguf", {"general.name": written})
    assert mtmd.load(path).count_tokens(noise(3584, 3584)) == (side // 28) ** 2


@needs("llama_cpp")
def test_llava_gguf_padding_matches_llama_cpp(tiny, tmp_path):
    from tests.tools.llamacpp import LlamaCppEncoder

    path = export_like_llama_cpp(tiny("llava")[0], tmp_path / "a.gguf")
    mtmd.load(path).save_gguf(tmp_path / "again.gguf")
    config = mtmd.load(path).config
    assert mtmd.load(tmp_path / "again.gguf").config.rounded() == config.rounded()
    with LlamaCppEncoder(path) as reference:
        for image in (noise(451, 300), noise(60, 330), noise(1, 700), noise(120, 60), noise(50, 50)):
            [[square]] = config.preprocessing.sizing.draw(
                config, image, mtmd.load(path).preprocess(image).layout
            )
            assert (reference.encode(Image.fromarray(square.numpy())) == reference.encode(image)).all()


def test_llava_token_boxes_with_padding_and_cropping(tiny, tmp_path):
    """The input square is 6 tokens per side."""
    path, image = export_like_llama_cpp(tiny("llava")[0], tmp_path / "a.gguf"), noise(360, 240)
    padded = mtmd.load(path).encode(image)
    assert padded.token_box(6) == pytest.approx((0, 0, 60, 60))
    cropped = mtmd.load(path, overrides={"shortest_edge": 84}).encode(image)
    assert cropped.values.equal(mtmd.load(tiny("llava")[0]).encode(image).values)
    assert cropped.token_box(6) == pytest.approx((60, 40, 100, 80))


@needs("llama_cpp")
@pytest.mark.parametrize("size", [(2400, 1800), (600, 504), (90, 70)])
def test_gemma4_gguf_token_count_matches_llama_cpp(tiny, tmp_path, size):
    from tests.tools.llamacpp import LlamaCppEncoder

    path, image = export_like_llama_cpp(tiny("gemma4")[0], tmp_path / "a.gguf"), noise(*size)
    encoder = mtmd.load(path)
    with LlamaCppEncoder(path, flash=True) as reference:
        expected = len(reference.encode(image))
    assert encoder.count_tokens(image) == expected
    assert encoder.count_tokens(image, max_tokens=1120) == expected


@pytest.mark.parametrize("size", [(2400, 1800), (90, 70)])
def test_gemma4_upscales_past_max_size_only_on_request(tiny, tmp_path, size):
    directory, image = tiny("gemma4")[0], noise(*size)
    path = export_like_llama_cpp(directory, tmp_path / "a.gguf")
    max_token_count = mtmd.load(directory, overrides={"soft_tokens": 1120}).count_tokens(image)
    for encoder in map(mtmd.load, (directory, path)):
        with pytest.warns(UserWarning, match="cannot enlarge"):
            assert encoder.count_tokens(image, min_tokens=1120) == max_token_count
        assert encoder.count_tokens(image, min_tokens=2000) >= 2000
    as_stored = mtmd.load(path, overrides={"soft_tokens": 280, "most_soft_tokens": 1})
    assert 250 < as_stored.count_tokens(image) <= 280
    assert as_stored.count_tokens(image, min_tokens=1120) > 1120


@pytest.mark.parametrize(("name", "words"), [("mistral3", ["e", "Bay"]), ("lightonocr", ["eBay"])])
def test_regex_fix_applies_only_to_mistral(tiny, tmp_path, name, words):
    """Mistral's reference tokenizer splits before a capital letter, but its tokenizer.json does not."""
    directory = shutil.copytree(tiny(name)[0], tmp_path / "a")
    with_settings(directory, model_type="mistral3", transformers_version="4.50.0")
    letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    # transformers applies the fix only to a large vocabulary.
    entries = [*letters, "ay", "Bay", "eBay", *(f"#{index}" for index in range(100_000))]
    vocab = {entry: index for index, entry in enumerate(entries)}
    published = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "y"), ("B", "ay"), ("e", "Bay")]))
    published.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\p{L}+"), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    published.save(str(directory / "tokenizer.json"))
    tokens = mtmd.load_chat(directory)._reply_generator.backend.tokenizer.tokenize("eBay", special=False)
    assert [entries[token] for token in tokens] == words


@pytest.mark.parametrize("add_bos_token", [False, True])
@pytest.mark.filterwarnings("ignore:the model has no chat template")
def test_deepseek_ocr_honors_add_bos_token(tiny, tmp_path, add_bos_token):
    directory = shutil.copytree(tiny("deepseek_ocr")[0], tmp_path / "a")
    path, token = directory / "tokenizer_config.json", "<|endoftext|>"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"add_bos_token": add_bos_token, "bos_token": token})
    )
    vocab = mtmd.load_chat(directory)._reply_generator.backend.tokenizer
    assert vocab.start == (vocab.tokenize(token, special=True)[0] if add_bos_token else None)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_llama_tokenizer_bos_and_spaces_match_processor(tiny, tmp_path, start, legacy):
    """LLaVA's published templates write no start token."""
    directory = shutil.copytree(tiny("llava")[0], tmp_path / "llava")
    words = ["<unk>", "<s>", "</s>", "▁", "\n", ":", *string.ascii_letters]
    tokenizer = transformers.LlamaTokenizer(
        vocab={word: index for index, word in enumerate(words)},
        merges=[],
        legacy=legacy,
        add_bos_token=True,
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    tokenizer.chat_template = (
        start + "USER: {% for part in messages[0].content %}"
        "{{ '<image>\\n' if part.type == 'image' else part.text }}{% endfor %} ASSISTANT:"
    )
    tokenizer.save_pretrained(directory)
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil.from_pretrained(directory),
        transformers.AutoTokenizer.from_pretrained(directory),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tokenizer.chat_template,
    )
    content = [{"type": "image", "image": mtmd.read_image(WIDE)}, {"type": "text", "text": "Hi"}]
    [expected] = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=True)
    entries = build_prompt_tokens(mtmd.load_chat(directory), "Hi", [WIDE])
    assert [entry if isinstance(entry, int) else processor.image_token_id for entry in entries] == expected
    assert expected[0] == tokenizer.bos_token_id


def test_template_can_read_text_from_part_content(tiny, tmp_path):
    directory = shutil.copytree(tiny("pixtral")[0], tmp_path / "pixtral")
    expected = build_prompt_tokens(mtmd.load_chat(directory), "Where is it?", [WIDE])
    template = directory / "chat_template.jinja"
    assert "part.text" in template.read_text()
    template.write_text(template.read_text().replace("part.text", "part.content"))
    assert build_prompt_tokens(mtmd.load_chat(directory), "Where is it?", [WIDE]) == expected


def test_error_identifies_unsupported_checkpoint_type(tiny, tiny_folder, tiny_gguf, tmp_path):
    def copy(name, *omitted):
        return shutil.copytree(tiny_folder, tmp_path / name, ignore=shutil.ignore_patterns(*omitted))

    transformers.BeitConfig().save_pretrained(tmp_path / "beit")
    transformers.LlamaConfig().save_pretrained(tmp_path / "llama")
    (copy("lora", "config.json") / "adapter_config.json").write_text("{}")
    vision = json.loads((tiny_folder / "config.json").read_text())["vision_config"]
    for source, message in (
        (tmp_path / "beit", "unknown model type 'beit'"),
        (tmp_path / "llama", "a text model"),
        (tmp_path / "lora", "a LoRA adapter"),
        (rewrite_gguf(tiny_gguf, tmp_path / "lora.gguf", {"general.type": "adapter"}), "a LoRA adapter"),
        (copy("bare", "preprocessor_config.json"), "preprocessor_config.json is missing"),
        (with_settings(copy("gelu"), vision_config=vision | {"hidden_act": "gelu"}), "hidden_act is 'gelu'"),
    ):
        with pytest.raises(mtmd.CheckpointError, match=message):
            mtmd.load(source)
    for name, message in (("lora", "a LoRA adapter"), ("beit", "a beit model cannot generate text")):
        with pytest.raises(mtmd.CheckpointError, match=message):
            mtmd.load_chat(tmp_path / name)


def test_split_mmproj_loads_from_any_shard(tiny_gguf, encoder, tmp_path):
    reader, writer = (
        gguf.GGUFReader(tiny_gguf),
        gguf.GGUFWriter(tmp_path / "mmproj.gguf", "clip", split_max_tensors=40),
    )
    for key, field in reader.fields.items():
        if key.startswith("clip."):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second, third = sorted(tmp_path.iterdir())
    for source in (first, third, tmp_path):
        assert mtmd.load(source, precision="float32").encode(TALL).values.equal(encoder.encode(TALL).values)
    second.unlink()
    with pytest.raises(mtmd.CheckpointError, match=f"{second.name} is missing"):
        mtmd.load(first)
    with pytest.raises(mtmd.CheckpointError, match="split into 3 parts"):
        mtmd.load(first.rename(tmp_path / "renamed.gguf"))


def quantize_to_fp8(directory, target):
    """Quantize the text model's MLPs block-wise to FP8, and return their dequantized values."""
    shutil.copytree(directory, target)
    tensors, values = load_file(target / "model.safetensors"), {}
    for name in [name for name in tensors if "vis" not in name and ".mlp." in name]:
        blocks = tensors[name].unflatten(0, (-1, 16)).unflatten(2, (-1, 16))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        quantized = (blocks / scales).to(torch.float8_e4m3fn)
        tensors |= {
            name: quantized.view_as(tensors[name]),
            f"{name}_scale_inv": scales[:, 0, :, 0].contiguous(),
        }
        values[name] = (quantized.float() * scales).view_as(tensors[name])
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return values


@needs("accelerate")
@pytest.mark.parametrize("name", ["qwen3vl", "qwen35", "smolvlm"])
def test_fp8_text_model_is_dequantized_or_rejected(tiny, tmp_path, name):
    values = quantize_to_fp8(tiny(name)[0], fp8 := tmp_path / "fp8")
    with pytest.raises(mtmd.CheckpointError, match="weight_scale_inv would go unused"):
        mtmd.load_chat(fp8, text_backend="transformers")
    if name != "qwen35":  # which the native decoder does not run
        with pytest.raises(mtmd.CheckpointError, match=r"is F8_E4M3, and config\.json names no quantisation"):
            mtmd.load_chat(fp8, text_backend="native")

    dequantized = shutil.copytree(tiny(name)[0], tmp_path / "plain")
    save_file(
        load_file(dequantized / "model.safetensors") | values,
        dequantized / "model.safetensors",
        {"format": "pt"},
    )
    with_settings(fp8, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    actual, expected = (
        oracle.our_greedy(mtmd.load_chat(directory, precision="float32", device="cpu"), 4, "Hi", WIDE)[2]
        for directory in (fp8, dequantized)
    )
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    ("extra_tensor", "is_rejected"),
    [
        ("model.layers.1.self_attn.q_norm.weight", True),
        ("model.layers.3.mlp.up_proj.weight", True),
        ("lm_head.bias", True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("model.mtp.layers.0.mlp.up_proj.weight", False),
    ],
)
def test_unused_text_tensor_is_rejected_unless_ignorable(tmp_path, extra_tensor, is_rejected):
    tiny_models.text_only("llama", tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(
        {k: v.clone() for k, v in load_file(file).items()} | {extra_tensor: torch.ones(4)},
        file,
        {"format": "pt"},
    )
    if is_rejected:
        with pytest.raises(mtmd.CheckpointError, match=f"{extra_tensor} is not used"):
            mtmd.load_chat(tmp_path)
    else:
        assert mtmd.load_chat(tmp_path).generate("Hi", max_new_tokens=2).completion_tokens == 2


def load_text_model(tmp_path, backend, template=TEMPLATE):
    model = tiny_models.text_only("llama", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    return mtmd.load_chat(
        tiny_ggufs.write(model, tmp_path / "a.gguf", template) if backend == "llama.cpp" else tmp_path
    )


def generate_forced(chat, text, prompt="Hi", **options):
    """Return the chat's reply when sampling is forced to produce `text`."""
    generator = chat._reply_generator
    processor = force_tokens(generator.backend.tokenizer.tokenize(text, special=True), None)
    with patch.object(generator.engine.sampler, "_processors", [processor]):
        return chat.generate(prompt, **options)


def render_prompt(chat, prompt, **options):
    return chat._reply_generator.backend.tokenizer.detokenize(build_prompt_tokens(chat, prompt, **options))


@pytest.mark.parametrize("backend", BACKENDS)
def test_reply_keeps_special_tokens_except_eos(tmp_path, backend):
    text = "a<|vision_start|><|image_pad|> b <|vision_end|>"
    assert generate_forced(load_text_model(tmp_path, backend), f"{text}<|im_end|>c").text == text


def test_kimi_reasoning_tags_and_thinking_option(tmp_path):
    chat = load_text_model(
        tmp_path, "transformers", TEMPLATE + "{% if thinking is false %}plainly{% endif %}"
    )
    reply = generate_forced(chat, "◁think▷hm◁/think▷Yes<|im_end|>")
    assert reply.reasoning == "hm"
    assert reply.text == "Yes"
    assert render_prompt(chat, "Hi", thinking=False).endswith("plainly")
    assert not render_prompt(chat, "Hi", thinking=True).endswith("plainly")


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json", "tokenizer_config.json"])
def test_template_list_selects_default(tmp_path, file):
    tiny_models.text_only("llama", tmp_path)
    before = json.loads((tmp_path / file).read_text()) if (tmp_path / file).exists() else {}
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": TEMPLATE}]
    (tmp_path / file).write_text(json.dumps(before | {"chat_template": templates}))
    assert (
        render_prompt(mtmd.load_chat(tmp_path), "Hi")
        == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


@needs("llama_cpp")
def test_sliding_window_cache_is_small_and_truncates_correctly(tmp_path, caplog, monkeypatch):
    import llama_cpp

    make_mimo_text.write(path := tmp_path / "text.gguf")
    full_cache = llama_cpp.Llama(
        str(path), n_ctx=4096, verbose=False, n_threads=1, logits_all=True, swa_full=True
    )
    chat = mtmd.load_chat(path, flash_attention=False, parallel=1)
    token_counts = record_batch_sizes(chat, monkeypatch)
    long_prompt = "".join(f"{index} sheep. " for index in range(150))
    # A prompt far longer than the window, one that diverges inside the window, and one far before it.
    for prompt, max_token_count in (
        (long_prompt, 2000),
        (long_prompt[:-100] + "?", 100),
        (long_prompt[:400] + "?", 500),
    ):
        token_counts.clear()
        with caplog.at_level("DEBUG", "mtmd.llama"):
            logits = oracle.our_greedy(chat, 2, prompt)[2][0]
        caplog.set_level("ERROR", "mtmd.llama")
        full_cache.reset()
        full_cache.eval(build_prompt_tokens(chat, prompt))
        assert relative_error(logits, full_cache.scores[full_cache.n_tokens - 1]) < 2e-3
        assert sum(token_counts) < max_token_count
    assert "SWA KV cache, size = 768 cells" in " ".join(caplog.text.split())


@needs("llama_cpp")
def test_llama_cpp_is_freed_at_exit_even_under_a_daemon_thread(text_gguf):
    program = f"""
import atexit
atexit.register(lambda: thread.join())  # it runs last. Python aborts if it ends a thread inside PyTorch.
import threading, llama_cpp, mtmd
free = llama_cpp.llama_model_free
llama_cpp.llama_model_free = lambda model: print("freed", free(model))
stream, started = mtmd.load_chat({str(text_gguf)!r}).stream("Hi"), threading.Event()
threading.excepthook = lambda _: None
(thread := threading.Thread(target=lambda: [started.set() for _ in stream], daemon=True)).start()
started.wait()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[:1] == ["freed"], result.stderr


def test_index_keeps_original_resample_setting(shell, tiny, tmp_path):
    model = shutil.copytree(tiny("qwen25vl")[0], tmp_path / "model")
    flags = "-m", model, "-o", tmp_path / "out", "--precision", "float32"
    shell("mtmd", "embed", WIDE, *flags)
    (model / "preprocessor_config.json").write_text(json.dumps(tiny_models.QWEN25_PIXELS | {"resample": 0}))
    assert shell("mtmd", "embed", WIDE, TALL, *flags)[0] == 0
    expected = mtmd.load(tiny("qwen25vl")[0], precision="float32").encode(TALL)
    assert relative_error(mtmd.open_embeddings(tmp_path / "out")[TALL], expected) < 1e-5


@pytest.mark.parametrize(
    "stale_config", [{"group_size": 64, "bits": 4}, {"quant_method": "compressed-tensors", "format": "dense"}]
)
def test_stale_quantization_config_is_ignored(tiny, tmp_path, stale_config):
    directory = with_settings(
        shutil.copytree(tiny("qwen3vl")[0], tmp_path / "a"), quantization_config=stale_config
    )
    actual, expected = (
        mtmd.load_chat(f, precision="float32").generate("Hi", max_new_tokens=4)
        for f in (directory, tiny("qwen3vl")[0])
    )
    assert actual == expected
