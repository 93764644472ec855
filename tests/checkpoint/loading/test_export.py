"""Exported mmproj files, as llama.cpp and mtmd read them."""

import shutil

import gguf
import numpy as np
import pytest

import mtmd
from mtmd.checkpoint.formats import gguf_writer
from tests.support import CAT, ROCKET, SMOLVLM, TALL, mean_cosine, needs, relative_error, rewrite_gguf
from tests.tools import converter, tiny_ggufs
from tests.tools.tiny_models import SEEING, TOKENS, as_original_internvl, rename

TYPES = ["f32", "f16", "bf16", "q8_0"]
CONVERTED = ["mimovl", *(name for name in SEEING if "llava" not in name)]  # LLaVA has a converter of its own


def make_unresized_image(config):
    """Return an image that neither implementation resizes, so that both get the same pixels."""
    size = (
        (config.longest_edge or config.tile_size, config.tile_size)
        if config.tile_size and config.family != "lfm2"
        else (11 * config.unit, 6 * config.unit)
    )
    size = {
        "gemma3": (224, 224),
        "hunyuan": (352, 160),  # at the position table's own size, only llama.cpp resizes
        "llava": (84, 84),
        "minicpm": (224, 112),
        **dict.fromkeys(("gemma4", "gemma4_unified"), (10 * config.unit, 7 * config.unit)),
    }.get(config.family, size)
    return mtmd.read_image(ROCKET).resize(size)


@needs("llama_cpp")
@pytest.mark.parametrize("file_type", TYPES)
@pytest.mark.parametrize("name", ["mimovl", *SEEING])
def test_llama_cpp_reads_export(shell, tiny, source, tmp_path, name, file_type):
    from tests.tools.llamacpp import LlamaCppEncoder

    path = tmp_path / "mmproj.gguf"
    assert shell("mtmd", "convert", source(name), "-o", path, "--type", file_type)[:2] == (0, "")
    llama_cpp_overrides = {
        "hunyuan": {"table_resize": "bilinear_plus_a_tenth"},
        "lfm2": {"min_image_tokens": 64, "max_image_tokens": 256},  # fixed in llama.cpp
    }.get(name)
    encoder = mtmd.load(source(name), precision="float32", overrides=llama_cpp_overrides)
    image = make_unresized_image(encoder.config)
    # llama.cpp counts HunyuanOCR's tokens only with a text model with M-RoPE.
    text = tiny_ggufs.write(tiny("qwen25vl")[1], tmp_path / "text.gguf", None) if name == "hunyuan" else None
    with LlamaCppEncoder(path, text=text) as llama_cpp:
        reference, actual = llama_cpp.encode(image), encoder.encode(image)
    if encoder.config.family == "pixtral":  # llama.cpp's embedding includes the row separator tokens
        reference = np.delete(reference, np.s_[11::12], axis=0)
    if name in ("kimivl", "llava", "llava_next"):  # llama.cpp deviates from these, as docs/models.md says
        assert len(reference) % actual.layout.main.frame_tokens == 0
        assert reference.shape[1] == actual.values.shape[1]
    elif file_type == "f32":
        assert relative_error(reference, actual) < 2e-3
    else:
        assert mean_cosine(reference, actual) > 0.999


@pytest.mark.parametrize("file_type", TYPES)
@pytest.mark.parametrize("name", ["mimovl", *SEEING])
def test_export_round_trips(source, tmp_path, name, file_type):
    original = mtmd.load(source(name), precision="float32")
    original.save_gguf(path := tmp_path / "mmproj.gguf", type=file_type)
    reloaded = mtmd.load(path, precision="float32")
    assert reloaded.config.rounded() == original.config.rounded()
    assert mean_cosine(reloaded.encode(TALL), original.encode(TALL)) > 0.999
    assert file_type.upper() in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("converted")
    files = {name: directory / f"mmproj-{name}.gguf" for name in CONVERTED}
    sources = {name: source(name) for name in SEEING}
    sources["mimovl"] = converter.with_token_audio(source("mimovl"), directory / "mimovl")
    # transformers saves K2.5 under other names than the published ones, which the converter and `save` use.
    mtmd.load_model(source("kimik25")).save(directory / "kimik25")
    sources["kimik25"] = converter.with_settings(
        directory / "kimik25", architectures=["KimiK25ForConditionalGeneration"]
    )
    # The converter knows Qwen4's tower only under the name of the experimental release.
    sources["qwen4"] = converter.with_settings(
        shutil.copytree(source("qwen4"), directory / "qwen4"),
        architectures=["Qwen4ExpForConditionalGeneration"],
    )
    sources["internvl"] = as_original_internvl(source("internvl"), directory / "internvl")
    # The converter expects no head, as in the published ones.
    for name in ("gemma4", "gemma4_small", "gemma4_unified", "lfm2"):
        sources[name] = shutil.copytree(source(name), directory / name)
        rename(sources[name], {"lm_head": "model.language_model.lm_head"})
    rename(sources["lfm2"], {"vision_tower.": "vision_tower.vision_model."})  # as published
    converter.with_settings(sources["gemma4_unified"], audio_config={"audio_embed_dim": 8})  # it needs one
    converter.convert([(sources[name], file) for name, file in files.items()], directory)
    return files


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", CONVERTED)
def test_export_equals_llama_cpp_converter_output(source, tiny, converted, tmp_path, name):
    """The export is from an int8 encoder, whose precision must not reach the file."""
    mtmd.load(source(name), precision="int8").save_gguf(path := tmp_path / "mmproj.gguf", type="f32")
    actual, reference = (
        {t.name: t.data for t in gguf.GGUFReader(file).tensors} for file in (path, converted[name])
    )
    if name in ("mistral3", "pixtral"):  # the converter omits the token embedding that llama.cpp needs
        table = tiny(name)[1].get_input_embeddings().weight.detach()
        assert np.array_equal(actual.pop("v.token_embd.img_break"), table[TOKENS.index("<|media_end|>")])
    unused = "a.", "v.view_seperator"  # audio, and a tensor of HunyuanOCR that never runs
    assert actual.keys() == {key for key in reference if not key.startswith(unused)}
    assert [key for key in actual if not np.array_equal(actual[key], reference[key])] == []


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", CONVERTED)
def test_converter_output_matches_safetensors_embeddings(source, converted, name):
    overrides = {"soft_tokens": 70} if "gemma4" in name else None
    overrides = {"min_image_tokens": 4, "max_image_tokens": 16} if name == "lfm2" else overrides
    original, reference = (
        mtmd.load(path, precision="float32", overrides=overrides) for path in (source(name), converted[name])
    )
    image = make_unresized_image(original.config)
    assert relative_error(reference.encode(image), original.encode(image)) < 1e-5


def test_q8_0_falls_back_to_f16_for_unaligned_width(tiny, tmp_path):
    mtmd.load(tiny("qwen25vl")[0]).save_gguf(path := tmp_path / "mmproj.gguf", type="q8_0")
    dtypes = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert dtypes["v.blk.0.ffn_up.weight"] == "Q8_0"
    assert dtypes["v.blk.0.ffn_down.weight"] == "F16"


def fuse_qkv(tensors):
    query_names = [name for name in tensors if "attn_q." in name]
    qkv_names = {name: [name.replace("attn_q", f"attn_{part}") for part in "qkv"] for name in query_names}
    fused = {
        n.replace("attn_q", "attn_qkv"): np.concatenate([tensors[p] for p in qkv_names[n]])
        for n in query_names
    }
    return {}, fused | {part: None for names in qkv_names.values() for part in names}


def swap_ffn_names(tensors):
    pairs = [(name, name.replace("ffn_up", "ffn_down")) for name in tensors if "ffn_up" in name]
    return {}, {a: tensors[b] for pair in pairs for a, b in (pair, pair[::-1])}


def remove_pixel_limits(tensors):
    keys = ("clip.vision.image", "mtmd.video")
    return {f"{key}_{end}_pixels": None for key in keys for end in ("min", "max")}, {}


@pytest.mark.parametrize("change", [fuse_qkv, swap_ffn_names, remove_pixel_limits])
def test_gguf_variants_give_equal_embeddings(tiny, tmp_path, change):
    original = mtmd.load(tiny("qwen25vl")[0], precision="float32")
    original.save_gguf(path := tmp_path / "mmproj.gguf", type="f32")
    changes = change({tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors})
    other = mtmd.load(rewrite_gguf(path, tmp_path / "other.gguf", *changes), precision="float32")
    assert relative_error(other.encode(TALL), original.encode(TALL)) < 1e-6


@pytest.mark.parametrize(
    ("fault", "expected_error"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, mtmd.Error)]
)
def test_failed_export_keeps_old_file(encoder, tmp_path, monkeypatch, fault, expected_error):
    def convert(name, *rest, original=gguf_writer._convert_tensor):
        if name.startswith("v.blk.2."):
            raise fault
        return original(name, *rest)

    encoder.save_gguf(path := tmp_path / "mmproj.gguf", type="f16")
    old_bytes = path.read_bytes()
    monkeypatch.setattr(gguf_writer, "_convert_tensor", convert)
    with pytest.raises(expected_error):
        encoder.save_gguf(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old_bytes]


@pytest.mark.parametrize(
    ("name", "overrides"), [("mimovl", {"merger_norm": "rms"}), ("qwen25vl", {"square_window": 56})]
)
def test_setting_without_gguf_key_is_rejected(source, tmp_path, name, overrides):
    with pytest.raises(mtmd.CheckpointError, match=f"no key for {min(overrides)}"):
        mtmd.load(source(name), overrides=overrides).save_gguf(tmp_path / "mmproj.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.hub
def test_exported_real_smolvlm_identifies_cat(shell, tmp_path):
    path = tmp_path / "mmproj.gguf"
    assert shell("mtmd", "convert", SMOLVLM, "-o", path, "--type", "q8_0")[0] == 0
    flags = "--mmproj", path, "--temp", 0, "--image-max-tokens", 64
    assert "cat" in shell("mtmd-cli", CAT, "What animal is this?", *flags)[1].lower()


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["llava", "llava_next"])
def test_llava_converter_output_matches_safetensors_embeddings(source, tmp_path, name):
    path = converter.convert_llava(source(name), tmp_path)
    overrides = {"shortest_edge": 0} if name == "llava" else None  # as llama.cpp reads that file
    original, reference = (
        mtmd.load(source(name), precision="float32", overrides=overrides),
        mtmd.load(path, precision="float32"),
    )
    assert reference.config.rounded() == original.config.rounded()
    assert relative_error(reference.encode(TALL), original.encode(TALL)) < 2e-3  # some layers are float16


def test_pixtral_without_its_text_model_cannot_be_exported(source, tmp_path):
    (shutil.copytree(source("mistral3"), tmp_path / "a") / "tokenizer.json").unlink()
    with pytest.raises(mtmd.CheckpointError, match=r"embedding of \[IMG_BREAK\]"):
        mtmd.load(tmp_path / "a").save_gguf(tmp_path / "mmproj.gguf")
