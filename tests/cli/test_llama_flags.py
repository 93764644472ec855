"""llama.cpp's flags for fetching, loading and placing a text model take effect."""

import re
import shutil

import pytest

import mtmd
from tests.checkpoint.test_hub import hub  # noqa: F401
from tests.support import TALL, needs
from tests.tools import tiny_ggufs

pytestmark = needs("llama_cpp")


@pytest.fixture
def run_gguf(shell, text_gguf, tiny_gguf):
    models = "-m", text_gguf, "-mm", tiny_gguf, "--precision", "float32"
    return lambda *flags: shell("mtmd-cli", TALL, "What is this?", *models, "--temp", 0, "-n", 10, *flags)


@pytest.mark.parametrize(
    ("flags", "batch_size", "ubatch_size"),
    [([], 512, 512), (["-b", 32, "-ub", 8], 32, 8), (["-b", 1], 1, 1), (["-ub", 1024], 1024, 1024)],
)
def test_batch_sizes_reach_llama_cpp(run_gguf, flags, batch_size, ubatch_size):
    _, stdout, stderr = run_gguf("-v", *flags)
    assert re.search(rf"n_batch += {batch_size}\n", stderr)
    assert re.search(rf"n_ubatch += {ubatch_size}\n", stderr)
    assert stdout == "pobvolbolb\n"


def test_batch_smaller_than_parallel(tiny, tmp_path):
    directory, model = tiny("qwen35")
    path = tiny_ggufs.write(model, tmp_path / "text.gguf", (directory / "chat_template.jinja").read_text())
    chat = mtmd.load_chat(path, mmproj=directory, batch_size=1, ubatch_size=1, parallel=4)
    replies = chat.generate_many("Hi", [TALL] * 4, max_new_tokens=3)
    assert [reply.completion_tokens for reply in replies] == [3] * 4


def test_log_is_silent_after_verbose_command(run_gguf):
    run_gguf("-v")
    assert "n_batch" not in run_gguf()[2]


@pytest.mark.parametrize(
    ("flags", "mode"),
    [(["--no-mmap"], "none"), (["--mlock"], "mmap+mlock"), (["--mlock", "--no-mmap"], "mlock")],
)
def test_load_mode_reaches_llama_cpp(run_gguf, flags, mode):
    assert f"load_mode = {mode})" in run_gguf("-v", *flags)[2]


@pytest.mark.parametrize(
    ("flags", "expected_layers"),
    [
        (["--cpu-moe"], {"1", "2"}),
        (["-ncmoe", 2], {"1"}),
        (["-ncmoe", 0], set()),
        (["-ot", r"blk\.0\.attn_q=CPU,blk\.2\.attn_k=CPU"], {"0", "2"}),
    ],
)
def test_tensor_overrides_reach_llama_cpp(run_gguf, flags, expected_layers):
    _, stdout, stderr = run_gguf("-v", *flags)
    assert set(re.findall(r"tensor blk\.(\d+)\..* overridden to CPU", stderr)) == expected_layers
    assert stdout == "pobvolbolb\n"


def test_gpu_split_reaches_llama_cpp(run_gguf, monkeypatch):
    import llama_cpp

    load_model, received = llama_cpp.llama_model_load_from_file, []

    def record_params(path, params):
        received.append(params)
        return load_model(path, params)

    monkeypatch.setattr(llama_cpp, "llama_model_load_from_file", record_params)
    assert run_gguf("-sm", "row", "-ts", "3,1", "-mg", 1)[0] == 0
    assert received[0].split_mode == llama_cpp.LLAMA_SPLIT_MODE_ROW
    assert received[0].tensor_split[:3] == [3, 1, 0]
    assert received[0].main_gpu == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-ot", "exps=NPU9"], "unknown buffer type 'NPU9'"),
        (["-ot", "(=CPU"], "llama.cpp cannot load it"),
        (["-ts", ",".join("1" * 200)], "tensor_split has 200 values"),
        (["-ts", "1,nan"], "tensor_split must be"),
        (["-b", 2**32], "batch_size must be at most"),
    ],
)
def test_invalid_placement_is_rejected(run_gguf, flags, message):
    code, _, stderr = run_gguf(*flags)
    assert code == 1
    assert message in stderr


def test_other_backends_reject_cache_type(tiny):
    with pytest.raises(mtmd.CheckpointError, match="cache_type_k='q4_0' requires a GGUF"):
        mtmd.load_chat(tiny("qwen3vl")[0], cache_type_k="q4_0")


def test_other_backends_report_unused_options(tiny):
    with pytest.warns(UserWarning, match="load_mode, main_gpu: no effect"):
        mtmd.load_chat(tiny("qwen3vl")[0], load_mode="mlock", main_gpu=0)


@pytest.fixture
def hub_server(request, tmp_path, text_gguf):
    server = request.getfixturevalue("hub")
    (directory := tmp_path / "served").mkdir()
    server.repositories["org/mimo"] = directory
    for name in ("mimo-Q4_K_M.gguf", "other.gguf"):
        shutil.copy(text_gguf, directory / name)
    return server


def test_hf_file_overrides_quant(shell, hub_server):
    assert shell("mtmd-cli", "-hf", "org/mimo:Q4_K_M", "-hff", "other.gguf", "-p", "Hi", "-n", 1)[0] == 0
    assert set(hub_server.sent) == {"other.gguf"}


def test_offline_uses_only_the_cache(shell, hub_server):
    command = "mtmd-cli", "-hf", "org/mimo", "-p", "Hi", "-n", 1
    assert shell(*command, "--offline")[0] == 1
    assert not hub_server.sent
    assert shell(*command)[0] == 0
    hub_server.commit = "b" * 40  # an online run would fetch this revision
    hub_server.repositories.clear()
    assert shell(*command, "--offline")[0] == 0


@pytest.mark.parametrize("command", [["mtmd-cli"], ["mtmd", "ask"]])
def test_offline_rejects_url(shell, hub_server, text_gguf, command):
    stderr = shell(*command, f"{hub_server.url}/a.png", "-m", text_gguf, "-p", "Hi", "--offline")[2]
    assert "cannot download it with --offline" in stderr
