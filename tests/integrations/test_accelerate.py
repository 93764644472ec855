"""`mtmd.accelerate`: a transformers model gives what it gave before."""

import copy
import json
import pickle
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import mtmd
from tests.support import CAT, GOLDEN, SMOLVLM, TALL, WIDE, mean_cosine, needs, noise, relative_error
from tests.tools import oracle
from tests.tools.tiny_models import SEEING, text_only

PICTURES = [noise(230, 90), noise(70, 150, 1)]


def inputs(folder, model, media):
    encoder = mtmd.load(folder)
    items, config = [encoder.preprocess(item) for item in media], encoder.config
    is_video = items[0].layout.is_video
    runs = [run for item in items for run in [item.layout.main.frame_tokens] * item.grid.frames]
    runs = (
        [item.layout.tokens for item in items]
        if config.family in ("llava_next", "minicpm", "hunyuan")
        else runs
    )
    runs = [items[0].layout.tokens] if is_video and config.family == "qwen25vl" else runs
    return oracle.model_inputs(model, config, items, [t for run in runs for t in (70, *[None] * run, 80, 75)])


def check_generate(before, given):
    after = mtmd.accelerate(copy.deepcopy(before), precision="float32")
    (tokens, logits), (expected, expected_logits) = (oracle.greedy(m, 8, **given) for m in (after, before))
    assert tokens == expected
    assert relative_error(logits, expected_logits) < 1e-4
    return after


@pytest.mark.parametrize("name", SEEING)
def test_generate_gives_the_same_tokens(tiny, name):
    folder, before = tiny(name)
    after = check_generate(before, inputs(folder, before, PICTURES))
    encoder = mtmd.load(folder)
    with torch.no_grad():
        outputs = [oracle.tower_output(m, encoder.preprocess(WIDE), encoder.config) for m in (after, before)]
    if "llava" in name:  # its last block has not run
        assert outputs[0].last_hidden_state is None
    elif name == "lfm2":  # its padding is zeros here
        assert relative_error(*(torch.cat(output.pooler_output) for output in outputs)) < 1e-4
    else:
        assert relative_error(*(output.last_hidden_state for output in outputs)) < 1e-4


@pytest.mark.parametrize("name", ["qwen25vl", "qwen3vl", "qwen35", "kimik25", "smolvlm"])
def test_beam_search_on_a_copy(tiny, name):
    (folder, before), options = tiny(name), {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 4}
    after = copy.deepcopy(mtmd.accelerate(copy.deepcopy(before), precision="float32"))
    given = inputs(folder, before, PICTURES)
    assert after.generate(**given, **options).equal(before.generate(**given, **options))


@pytest.mark.parametrize("name", ["qwen25vl", "qwen3vl"])
def test_a_video_longer_than_a_pass(tiny, name):
    folder, before = tiny(name)
    given = inputs(folder, before, [mtmd.Video([noise(224, 128, seed) for seed in range(80)])])
    assert len(given["pixel_values_videos"]) > (2048 if name == "qwen25vl" else 256)
    check_generate(before, given)


@torch.no_grad()
def test_kimis_clips(tiny):
    before, grids = tiny("kimik25")[1], torch.tensor([[4, 6, 4], [1, 2, 8], [2, 4, 4]])
    pixels = torch.randn(grids.prod(1).sum(), 3, 14, 14, generator=torch.Generator().manual_seed(0))
    after = mtmd.accelerate(copy.deepcopy(before), precision="float32")
    ours, theirs = (
        torch.cat(m.model.get_video_features(pixels, grids).pooler_output) for m in (after, before)
    )
    assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize("name", ["qwen3vl", "kimik25", "smolvlm"])
@pytest.mark.parametrize("auto", [transformers.AutoModelForImageTextToText, transformers.AutoModel])
def test_a_loaded_model_in_bfloat16_frees_its_tower(tiny, name, auto):
    (folder, exact), encoder = tiny(name), mtmd.load(tiny(name)[0])
    model = auto.from_pretrained(folder, dtype=torch.bfloat16)
    tower = [weakref.ref(p) for key, p in model.named_parameters() if "vis" in key]
    assert mtmd.accelerate(model) is model is mtmd.accelerate(model)
    assert tower
    assert not any(parameter() is not None for parameter in tower)
    patches = encoder.preprocess(WIDE)
    ours = oracle.embeddings(model, patches, encoder.config)
    assert ours.dtype == torch.bfloat16
    assert mean_cosine(ours.float(), oracle.embeddings(exact, patches, encoder.config)) > 0.999


def checkpoints_own_code(folder):
    """Return a stand-in for a model whose code comes with its checkpoint: its config and tensors."""
    from safetensors.torch import load_file

    settings = json.loads((folder / "config.json").read_text())
    kind = type("Config", (transformers.PreTrainedConfig,), {"model_type": settings.pop("model_type")})
    model = transformers.PreTrainedModel(kind(**settings))
    for name, tensor in load_file(min(folder.glob("*.safetensors"))).items():
        module, (*path, last) = model, name.split(".")
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = module.get_submodule(part)
        module.register_parameter(last, nn.Parameter(tensor.float()))
    return model


def test_mimos_call_gives_llama_cpps_embeddings(tiny_folder):
    model = mtmd.accelerate(checkpoints_own_code(tiny_folder), precision="float32")
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(tiny_folder)
    given = processor([mtmd.read_image(WIDE), mtmd.read_image(TALL)], return_tensors="pt")
    tokens = model.visual(pixel_values=given.pixel_values, grid_thw=given.image_grid_thw)
    assert (
        relative_error(tokens, np.concatenate([np.load(GOLDEN / f"{n}.npy") for n in ("wide", "tall")]))
        < 1e-3
    )


@torch.no_grad()
def test_kimi_vls_call_gives_what_its_projector_takes(tiny):
    folder, same_tower = tiny("kimivl")
    model, given = (
        mtmd.accelerate(checkpoints_own_code(folder), precision="float32"),
        inputs(*tiny("kimivl"), PICTURES),
    )
    pixels, grids = given["pixel_values"], given["image_grid_thw"]
    units = model.vision_tower(pixels, grids[:, 1:])
    assert [len(picture) for picture in units] == (grids.prod(1) // 4).tolist()
    assert relative_error(torch.cat(units), same_tower.model.vision_tower(pixels, grids).pooler_output) < 1e-4


@needs("peft")
def test_adapters_in_the_text_model_stay_and_those_in_the_tower_are_refused(tiny):
    import peft

    def adapted(*targets):
        config = peft.LoraConfig(target_modules=list(targets), init_lora_weights=False)
        return peft.get_peft_model(copy.deepcopy(tiny("qwen3vl")[1]), config)

    check_generate(adapted("q_proj"), inputs(*tiny("qwen3vl"), PICTURES))
    with pytest.raises(mtmd.CheckpointError, match="merge_and_unload"):
        mtmd.accelerate(adapted("qkv"))


def test_what_cannot_be_accelerated_is_refused_and_left_alone(tiny, tmp_path):
    offloaded = copy.deepcopy(tiny("qwen3vl")[1])
    tower = offloaded.model.visual.to("meta")
    for model, options, cause in (
        (
            text_only("llama", tmp_path),
            {},
            "LlamaForCausalLM: unknown model type 'llama'; the known ones are",
        ),
        (nn.Linear(2, 2), {}, "takes a model of transformers"),
        (SMOLVLM, {}, "takes a model of transformers"),
        (offloaded, {}, "^[A-Za-z0-9]+: [^:]*not in memory"),
        (checkpoints_own_code(tiny("kimik25")[0]), {}, "without trust_remote_code"),
        (tiny("qwen3vl")[1], {"precision": "float16"}, "precision must be"),
    ):
        with pytest.raises(mtmd.CheckpointError, match=cause):
            mtmd.accelerate(model, **options)
    assert offloaded.model.visual is tower


def test_what_an_accelerated_model_cannot_do_is_refused(tiny, tmp_path):
    model = mtmd.accelerate(copy.deepcopy(tiny("smolvlm")[1]), precision="float32")
    with pytest.raises(mtmd.CheckpointError, match="save it before"):
        model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="lacks the vision tower"):
        model.state_dict()
    with pytest.raises(mtmd.CheckpointError, match="cannot be pickled"):
        pickle.dumps(model)
    with pytest.raises(mtmd.CheckpointError, match="already"):
        mtmd.accelerate(model, precision="int8")
    with pytest.raises(mtmd.MediaError, match="whole tiles of 128"):
        model.get_image_features(torch.ones(1, 1, 3, 64, 64))
    with pytest.raises(mtmd.MediaError, match="no gradients"):
        model.get_image_features(torch.ones(1, 1, 3, 128, 128, requires_grad=True))


@pytest.mark.slow
@pytest.mark.hub
def test_the_real_smolvlm_answers_as_before_in_a_pipeline():
    pipeline = transformers.pipeline("image-text-to-text", SMOLVLM, dtype=torch.float32, device="cpu")
    pipeline.processor.image_processor.size = {"longest_edge": 1024}
    content = [
        {"type": "image", "image": mtmd.read_image(CAT)},
        {"type": "text", "text": "Describe the animal."},
    ]

    def answer():
        options = {"max_new_tokens": 24, "do_sample": False}
        [result] = pipeline(text=[{"role": "user", "content": content}], generate_kwargs=options)
        return result["generated_text"][-1]["content"]

    before = answer()
    mtmd.accelerate(pipeline.model, precision="float32")
    assert answer() == before
    assert "cat" in before.lower()
