from types import SimpleNamespace

import pytest

from mtmd.generation.engine import GenerationEngine


@pytest.fixture
def model(monkeypatch):
    """Make any text model write `replies`, one after the other. An exception among them is raised."""
    state = SimpleNamespace(replies=[], prompts=[], most_at_once=0, running=0, tokens=0)

    def run(engine, job):
        vocabulary, reply = engine.backend.tokenizer, state.replies.pop(0)
        state.prompts.append(vocabulary.detokenize([entry for entry in job.tokens if isinstance(entry, int)]))
        state.job, state.running = job, state.running + 1
        state.most_at_once = max(state.most_at_once, state.running)
        try:
            if isinstance(reply, BaseException):
                raise reply
            tokens = vocabulary.tokenize(reply, special=False)
            for token in tokens[: job.max_new_tokens]:
                state.tokens += 1
                yield token
            if len(tokens) < job.max_new_tokens:
                yield min(vocabulary._eos_tokens)
        finally:
            state.running -= 1

    monkeypatch.setattr(GenerationEngine, "iter_tokens", run)
    return state
