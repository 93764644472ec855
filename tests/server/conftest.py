import shutil

import pytest

import mtmd
from tests.tools.serving import serving

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}{{ m.tool_call_id }}\n{{ m.reasoning_content }}"
    "{{ m.content }}{% for call in m.tool_calls %}"
    "<call>\n{{ call.function | tojson }}\n</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def plain_chat(tiny):
    return mtmd.load_chat(tiny("qwen3vl")[0])


@pytest.fixture(scope="module")
def calling_chat(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("qwen3vl")[0], tmp_path_factory.mktemp("calling") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return mtmd.load_chat(folder)


@pytest.fixture
def server(plain_chat):
    with serving(plain_chat) as client:
        yield client
