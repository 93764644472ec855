"""Public functions whose arguments come from a dataclass."""

import inspect
import pickle
import pydoc

import numpy as np
import pytest

import mtmd


def names(function):
    return list(inspect.signature(function).parameters)


@pytest.mark.parametrize("loader", ["load_chat", "load_ocr", "load_retriever"])
def test_every_loader_shows_the_options_of_load(loader):
    function = getattr(mtmd, loader)
    assert names(function)[0] == "model"
    assert set(names(mtmd.load)[1:]) <= set(names(function))
    assert "max_image_pixels: int = 178956970" in pydoc.render_doc(function)
    assert pickle.loads(pickle.dumps(function)) is function


def test_a_wrong_keyword_is_refused_before_any_work(tiny):
    for load in (mtmd.load, mtmd.load_chat, mtmd.load_retriever):
        with pytest.raises(TypeError, match="unexpected keyword argument 'devise'"):
            load("no such model", devise="cpu")
        with pytest.raises(TypeError, match="too many positional"):
            load("no such model", "cpu")
    chat = mtmd.load_chat(model=tiny("qwen3vl")[0])
    for ask in (chat.generate, chat.stream, chat.generate_many):
        with pytest.raises(TypeError, match="unexpected keyword argument 'tools'"):
            ask("Hi", [], tools=[])
    assert names(chat.stream) == names(chat.generate)
    reply = chat.generate(prompt="Hi", media=None, max_new_tokens=np.int64(2), temperature=np.float32(0))
    assert reply.completion_tokens == 2
