"""Loading by hub name, against a fake hub on loopback."""

import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import mtmd
from tests.support import TALL, needs, relative_error
from tests.tools import fake_hub
from tests.tools.converter import with_settings


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with fake_hub.serving() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        yield server


@pytest.fixture
def gguf_repository(hub, tmp_path, tiny_gguf, text_gguf):
    directory = hub.repositories["org/mimo-GGUF"] = tmp_path / "served"
    (directory / "Q4_K_M").mkdir(parents=True)
    for name in ("mmproj-Q8_0", "mmproj-F16", "mmproj-BF16"):
        shutil.copy(tiny_gguf, directory / f"{name}.gguf")
    for name in ("mimo-BF16", "mimo-F16", "Q4_K_M/mimo-Q4_K_M"):
        shutil.copy(text_gguf, directory / f"{name}.gguf")


def stop_hub(hub):
    hub.shutdown()
    hub.server_close()


def test_downloads_only_tower_files_and_loads_offline(hub, tiny_folder, tmp_path, encoder):
    directory = hub.repositories["org/mimo"] = shutil.copytree(tiny_folder, tmp_path / "served")
    (directory / "model_pp0_ep0_shard0.safetensors").write_bytes(b"the text model")
    mtmd.load("org/mimo")
    assert "model_pp0_ep0_shard0.safetensors" not in hub.sent
    stop_hub(hub)
    embedding = mtmd.load("org/mimo", precision="float32").encode(TALL)
    assert relative_error(embedding, encoder.encode(TALL)) < 1e-5
    assert embedding.model == "org/mimo"


@pytest.mark.usefixtures("gguf_repository")
@pytest.mark.parametrize(
    ("suffix", "file"), [("", "mmproj-BF16.gguf"), ("/mmproj-F16.gguf", "mmproj-F16.gguf")]
)
def test_loads_tower_from_gguf_repository(hub, suffix, file):
    assert mtmd.load(f"org/mimo-GGUF{suffix}").width == 576
    assert set(hub.sent) == {file}


@needs("llama_cpp")
@pytest.mark.usefixtures("gguf_repository")
@pytest.mark.parametrize(
    ("suffix", "file"),
    [("", "Q4_K_M/mimo-Q4_K_M.gguf"), (":f16", "mimo-F16.gguf"), ("/mimo-BF16.gguf", "mimo-BF16.gguf")],
)
def test_chat_downloads_highest_precision_mmproj(hub, suffix, file):
    chat = mtmd.load_chat(f"org/mimo-GGUF{suffix}", precision="float32")
    assert set(hub.sent) == {file, "mmproj-BF16.gguf"}
    assert chat.generate("What is this?", TALL, max_new_tokens=10).text == "pobvolbolb"


@pytest.mark.usefixtures("gguf_repository")
@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("org/absent", {}, "no such file, directory or hub repository"),
        ("org/gated", {}, "gated.*hf auth login"),
        ("org/mimo-GGUF", {"revision": "v9"}, "no such revision"),
        pytest.param("org/mimo-GGUF/absent.gguf", {}, "not in the repository", marks=needs("llama_cpp")),
        pytest.param(
            "org/mimo-GGUF:Q2_K", {}, "no Q2_K text model among.*mimo-F16", marks=needs("llama_cpp")
        ),
    ],
)
def test_hub_error_names_model_and_cause(name, options, cause):
    with pytest.raises(mtmd.CheckpointError, match=f"^{name}: .*{cause}"):
        mtmd.load_chat(name, **options)


def test_offline_without_cache_raises(hub):
    stop_hub(hub)
    with pytest.raises(mtmd.CheckpointError, match="cannot be reached"):
        mtmd.load("org/mimo")


TEXT_BYTES = 2**22


@pytest.fixture
def shard(hub, tiny_folder, tmp_path):
    """A shard that contains both the tower's and a text model's tensors."""
    directory = hub.repositories["org/mimo"] = shutil.copytree(tiny_folder, tmp_path / "served")
    [path] = directory.glob("*.safetensors")
    text = {name: torch.ones(TEXT_BYTES // 8) for name in ("lm_head.weight", "w.weight")}
    save_file(load_file(path) | text, path)
    return path


def assert_hub_model_matches(encoder):
    actual = mtmd.load("org/mimo", precision="float32").encode(TALL)
    assert relative_error(actual, encoder.encode(TALL)) < 1e-5


@pytest.mark.parametrize("max_response_bytes", [None, 700_001])
def test_downloads_only_tower_bytes_once(hub, shard, encoder, max_response_bytes):
    hub.most_at_once = max_response_bytes
    assert_hub_model_matches(encoder)
    assert_hub_model_matches(encoder)
    assert hub.sent[shard.name] == shard.stat().st_size - TEXT_BYTES
    stop_hub(hub)
    assert_hub_model_matches(encoder)


def test_failed_download_resumes(hub, shard, encoder):
    tower_bytes = shard.stat().st_size - TEXT_BYTES
    hub.most_in_all = tower_bytes // 2
    with pytest.raises(mtmd.CheckpointError, match=r"download failed.*run again"):
        mtmd.load("org/mimo")
    hub.most_in_all = None
    assert_hub_model_matches(encoder)
    assert tower_bytes < hub.sent[shard.name] < 1.02 * tower_bytes  # the header is downloaded twice


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [(b"\xff" * 8, "truncated or damaged"), (b"\x02" + bytes(7) + b"{]", "header is damaged")],
)
def test_invalid_shard_header_is_rejected(shard, prefix, cause):
    shard.write_bytes(prefix + bytes(100))
    with pytest.raises(mtmd.CheckpointError, match=cause):
        mtmd.load("org/mimo")


def test_downloads_full_shard_without_range_support(hub, shard, encoder, tmp_path):
    hub.has_ranges = False
    assert_hub_model_matches(encoder)
    assert next((tmp_path / "cache").rglob(shard.name)).read_bytes() == shard.read_bytes()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    "request_part", ["GET /api/", "HEAD /org", "GET /org", "safetensors.index", "1.safetensors"]
)
def test_retries_on_retryable_status(hub, shard, encoder, monkeypatch, request_part, status):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.busy[request_part] = [status] * 2
    assert_hub_model_matches(encoder)
    assert hub.busy[request_part] == []


@pytest.mark.parametrize("status", [429, 503])
def test_persistent_error_status_raises_unless_cached(hub, shard, encoder, monkeypatch, status):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.busy[""] = [status] * 100
    with pytest.raises(mtmd.CheckpointError, match=f"busy.*{status}"):
        mtmd.load("org/mimo")
    hub.busy.clear()
    mtmd.load("org/mimo")
    hub.busy[""] = [status] * 100
    assert_hub_model_matches(encoder)
    assert len(hub.busy[""]) >= 98  # no retries


@pytest.mark.parametrize("request_part", ["GET /api/", "HEAD /org", "GET /org", "1.safetensors"])
def test_waits_for_rate_limit_reset(hub, shard, encoder, monkeypatch, request_part):
    delays = []

    def sleep(seconds):
        delays.append(seconds)
        if sum(delays) >= 200:
            hub.busy.clear()

    monkeypatch.setattr("time.sleep", sleep)
    hub.busy[request_part], hub.busy_headers = [429] * 100, {"RateLimit": '"api";r=0;t=200'}
    assert_hub_model_matches(encoder)
    assert delays == [201]


@pytest.mark.parametrize("revision", [None, fake_hub.COMMIT])
def test_timeout_raises_unless_cached(hub, shard, monkeypatch, revision):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.is_stalled = True
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        with pytest.raises(mtmd.CheckpointError, match="cannot be reached"):
            mtmd.load("org/mimo", revision=revision)
    hub.is_stalled = False
    expected = mtmd.load("org/mimo", revision=revision).encode(TALL).values
    hub.is_stalled = True
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**6)  # applies only to downloads
    monkeypatch.setattr(huggingface_hub.constants, "DEFAULT_ETAG_TIMEOUT", 0.1)
    assert mtmd.load("org/mimo", revision=revision).encode(TALL).values.equal(expected)


def test_pickled_model_loads_from_bot_conversion_of_its_commit(hub, tiny, tmp_path):
    (clip, reference), other = tiny("clip"), tiny("siglip")[0]
    directory = shutil.copytree(clip, tmp_path / "served", ignore=shutil.ignore_patterns("*.safetensors"))
    (directory / "pytorch_model.bin").write_bytes(b"a pickle")
    hub.repositories["org/clip"] = directory
    hub.pulls += [
        {"author": "stranger", "commits": ["1" * 40, hub.commit], "folder": other},
        {"author": "SFconvertbot", "commits": ["2" * 40, "0" * 40], "folder": other},
    ]
    with pytest.raises(mtmd.CheckpointError, match="pickled weights are never loaded"):
        mtmd.load("org/clip")
    hub.pulls.append({"author": "SFconvertbot", "commits": ["3" * 40, hub.commit], "folder": clip})
    for _ in ("online", "offline"):
        actual = mtmd.load_retriever("org/clip").encode_text(["a cat"])
        assert relative_error(actual, reference.of_texts(["a cat"])) < 1e-4
        stop_hub(hub)
    assert "pytorch_model.bin" not in hub.sent
    assert next((tmp_path / "cache").rglob("refs/main")).read_text() == hub.commit


def test_new_commit_downloads_only_changed_shard(hub, shard, encoder, tmp_path):
    mtmd.load("org/mimo")
    sent_bytes, assets = hub.sent[shard.name], tmp_path / "assets"
    hub.commit = "1" * 40
    assert_hub_model_matches(encoder)
    assert hub.sent[shard.name] == sent_bytes
    assert len(list(assets.rglob("*.excerpt"))) == 1

    tensors = load_file(shard)
    save_file(tensors | {"visual.merger.mlp.2.weight": -tensors["visual.merger.mlp.2.weight"]}, shard)
    hub.commit = "2" * 40
    for _ in ("online", "offline"):
        negated = mtmd.load("org/mimo", precision="float32").encode(TALL).values
        assert relative_error(-negated, encoder.encode(TALL)) < 1e-5
        stop_hub(hub)


@needs("llama_cpp")
def test_draft_model_is_not_selected(hub, tmp_path, text_gguf):
    (directory := tmp_path / "served").mkdir()
    hub.repositories["org/mimo"] = directory
    drafts = (f"{kind}-MiMo-Q8_0" for kind in ("dflash", "mtp", "eagle3", "dspark"))
    for name in ("MiMo-MTP-MXFP4", "MiMo-Q2_K", *drafts):
        shutil.copy(text_gguf, directory / f"{name}.gguf")
    mtmd.load_chat("org/mimo")
    assert set(hub.sent) == {"MiMo-MTP-MXFP4.gguf"}


@pytest.mark.parametrize(
    ("name", "omitted_files", "settings", "cause"),
    [
        ("mimovl", "nothing", {}, "does not know the model type 'mimo_v2'"),
        ("qwen3vl", "tokenizer*", {}, "tokenizer"),
        ("qwen3vl", "nothing", {"quantization_config": {"quant_method": "awq"}}, "AWQ"),
    ],
)
def test_unsupported_chat_model_downloads_no_weights(
    hub, source, tmp_path, name, omitted_files, settings, cause
):
    directory = shutil.copytree(
        source(name), tmp_path / "served", ignore=shutil.ignore_patterns(omitted_files)
    )
    hub.repositories["org/model"] = with_settings(directory, **settings)
    with pytest.raises(mtmd.CheckpointError, match=f"{cause}.*GGUF"):
        mtmd.load_chat("org/model")
    assert not [file for file in hub.sent if file.endswith(".safetensors")]


@pytest.mark.parametrize("constant", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_timeout_of_decades_does_not_overflow(hub, shard, monkeypatch, constant):
    monkeypatch.setattr(huggingface_hub.constants, constant, 1_500_000_000)
    assert mtmd.load("org/mimo").width == 576
