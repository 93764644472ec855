"""An error's remedies, in the terms of Python, the commands and the server."""

import ast
import pickle
import re
from pathlib import Path

import mtmd
from mtmd.cli.running import FLAGS
from mtmd.errors import PYTHON_TERMS, Hint, speaking
from tests.support import needs

ROOT = Path(__file__).parent.parent
SOURCES = [path for top in ("mtmd", "preprocess", "projectors") for path in (ROOT / top).rglob("*.py")]
FITS = Hint("{} would fit", "image_max_tokens", 64), Hint("raise {}", "context")


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def test_python_and_the_commands_word_a_remedy_in_their_own_terms():
    error = mtmd.PromptError("too long", *FITS)
    with speaking(FLAGS):
        assert str(error) == "too long; --image-max-tokens 64 would fit, or raise -c"
    assert str(error) == "too long; image_max_tokens=64 would fit, or raise context="


@needs("fastapi")
def test_a_client_hears_only_of_what_a_request_can_set():
    from mtmd.server.refusals import refusal_for

    assert str(refusal_for(mtmd.PromptError("too long", *FITS))) == "too long; image_max_tokens 64 would fit"
    assert str(refusal_for(mtmd.MediaError("a --pool.png: bad", FITS[1]))) == "a --pool.png: bad"


def test_remedies_outlive_a_name_and_a_pickle():
    error = mtmd.MediaError("too large", *FITS).about("https://me:secret@host/a.png?token=secret")
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), again.remedies) == (mtmd.MediaError, FITS)
    assert str(again).startswith("https://host/a.png: too large; image_max_tokens=64")
    assert "secret" not in again.worded(FLAGS)


def test_no_message_of_the_library_names_a_flag():
    """Only a command starts the server, so its operator may be told of flags."""
    for path in (path for path in SOURCES if path.parent.name not in ("cli", "server")):
        docstrings = {
            statement.lineno for statement in nodes(path, ast.Expr) if type(statement.value) is ast.Constant
        }
        for text in (str(node.value) for node in nodes(path, ast.Constant) if node.lineno not in docstrings):
            assert not re.search(r"[ (]--?[a-z]|^--[a-z][a-z-]* ", text), (path, text)


@needs("fastapi")
def test_someone_can_spell_the_option_of_every_remedy():
    from mtmd.server.refusals import FIELDS

    calls = [call for path in SOURCES for call in nodes(path, ast.Call)]
    options = {call.args[1].value for call in calls if ast.unparse(call.func) == "Hint" and call.args[1:]}
    assert "context" in options
    assert options <= {*PYTHON_TERMS, *FLAGS, *FIELDS}
