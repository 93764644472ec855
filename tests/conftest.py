import functools
import os

import pytest
import torch
from huggingface_hub import constants as hub_constants
from hypothesis import settings

import mtmd
from mtmd.checkpoint.formats.hub import cap_timeouts
from mtmd.cli import ask, main
from tests.support import SMOLVLM, WHISPER
from tests.tools import make_mimo_text, make_mimovl

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

cap_timeouts()  # for the tests and examples that download through transformers
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(hub_constants.HF_HUB_ETAG_TIMEOUT)

if "PYTEST_XDIST_WORKER" in os.environ:  # threads that wait for a busy core spin, and slow both workers
    os.environ["OMP_NUM_THREADS"] = str(threads := max(1, (os.cpu_count() or 1) // 2))
    torch.set_num_threads(threads)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--not-passed", action="store_true", help="leave out the tests that the last run passed")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--slow") or os.environ.get("MTMD_SKIP_NOTHING")):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow: run it with `pytest --slow`"))
    if config.getoption("--not-passed"):
        passed = set(config.cache.get("mtmd/passed", []))
        items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter, config):
    if not hasattr(config, "workerinput"):
        config.cache.set("mtmd/passed", [report.nodeid for report in terminalreporter.getreports("passed")])


@pytest.fixture(scope="session")
def tiny_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    make_mimovl.write(folder / "tiny.gguf", folder / "tiny")
    make_mimo_text.write(folder / "text.gguf")
    return folder


@pytest.fixture(scope="session")
def tiny_gguf(tiny_files):
    return tiny_files / "tiny.gguf"


@pytest.fixture(scope="session")
def tiny_folder(tiny_files):
    return tiny_files / "tiny"


@pytest.fixture(scope="session")
def text_gguf(tiny_files):
    return tiny_files / "text.gguf"


@pytest.fixture(scope="session")
def encoder(tiny_gguf):
    return mtmd.load(tiny_gguf, precision="float32")


@pytest.fixture
def mimo_chat(text_gguf, encoder):
    return mtmd.load_chat(text_gguf, mmproj=encoder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return the tiny model of a name: its folder, and the model in transformers."""
    from tests.tools import tiny_models
    from tests.tools.tiny_listeners import LISTENERS, whisper
    from tests.tools.tiny_readers import READERS
    from tests.tools.tiny_retrievers import RETRIEVERS, qwen3vl_embedding

    makers = tiny_models.SEEING | READERS | LISTENERS | RETRIEVERS
    makers |= {"qwen3vl_embedding": qwen3vl_embedding, "whisper": whisper}

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, makers[name](folder)

    return make


@pytest.fixture(scope="session")
def source(tiny, tiny_folder):
    """Return the folder of any family's tiny tower."""
    return lambda name: tiny_folder if name == "mimovl" else tiny(name)[0]


@pytest.fixture(scope="session")
def hearing_mimo(tiny_folder, tmp_path_factory):
    from tests.tools.tiny_listeners import with_mimos_ear

    return with_mimos_ear(tiny_folder, tmp_path_factory.mktemp("hearing") / "mimo")


@pytest.fixture(scope="session")
def transcriber():
    return mtmd.load_transcriber(WHISPER)


@pytest.fixture(scope="session")
def smolvlm_chat():
    return mtmd.load_chat(SMOLVLM, precision="float32")


@pytest.fixture
def shell(capfd):
    """Run `mtmd` or `mtmd-cli` in this process, and return its exit code, stdout and stderr."""

    def run(program, *arguments):
        capfd.readouterr()
        try:
            code = {"mtmd": main.main, "mtmd-cli": ask.main}[program]([str(a) for a in arguments])
        except SystemExit as exit:
            code = exit.code
        return code, *capfd.readouterr()

    return run
