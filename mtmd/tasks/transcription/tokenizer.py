"""Whisper's tokens: words, and those that name a language, a task or a time."""

import re

from tokenizers import Tokenizer

from mtmd.checkpoint.formats.interface import Settings
from mtmd.checkpoint.formats.repository import Repository
from mtmd.checkpoint.formats.safetensors_reader import read_json
from mtmd.errors import CheckpointError, PromptError, brief

_MAX_PROMPT_TOKENS = 128  # the last ones are kept


class WhisperTokenizer:
    def __init__(self, repository: Repository) -> None:
        path = repository.fetch("tokenizer.json")
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # it has no type of its own
            raise CheckpointError(f"tokenizer.json is damaged: {brief(error)}") from error
        settings = Settings(read_json(repository, "generation_config.json"))
        self.start_id, self.eos_id = self._get_token_id("startoftranscript"), self._get_token_id("endoftext")
        self.first_timestamp = self._get_token_id("notimestamps") + 1
        self.no_speech_id = self.first_timestamp - 2
        self.suppressed_ids = list(settings.get("suppress_tokens", default=()))
        self._transcribe_id, self._previous_id = (
            self._get_token_id("transcribe"),
            self._get_token_id("startofprev"),
        )
        names = (
            self._tokenizer.id_to_token(token)
            for token in range(self.start_id + 1, self._get_token_id("translate"))
        )
        self.language_ids = {
            str(name).strip("<|>"): token for token, name in enumerate(names, self.start_id + 1)
        }
        self.is_multilingual = bool(settings.get("is_multilingual", default=True))

    def parse_language(self, language: object) -> str | None:
        """Accept a code in any usual spelling: en, EN or en-US."""
        code = re.split("[-_]", language.strip().lower())[0] if isinstance(language, str) else language
        known = self.language_ids if self.is_multilingual else ["en"]
        if code is None or code in ("", "auto"):
            return None if self.is_multilingual else "en"
        if not isinstance(code, str) or code not in known:
            raise PromptError(f"the language must be one of {', '.join(sorted(known))}; not {language!r:.40}")
        return code

    def build_prompt(self, language: str, prompt: str) -> list[int]:
        text_ids = self._tokenizer.encode(f" {prompt.strip()[-4096:]}", add_special_tokens=False).ids
        prefix = (
            [self._previous_id, *(t for t in text_ids[-_MAX_PROMPT_TOKENS:] if t < self.eos_id)]
            if prompt.strip()
            else []
        )
        return [
            *prefix,
            self.start_id,
            *[self.language_ids[language], self._transcribe_id] * self.is_multilingual,
        ]

    def decode_text(self, tokens: list[int]) -> str:
        return " ".join(self._tokenizer.decode([token for token in tokens if token < self.eos_id]).split())

    def _get_token_id(self, name: str) -> int:
        if (token := self._tokenizer.token_to_id(f"<|{name}|>")) is None:
            raise CheckpointError(f"its tokenizer has no <|{name}|>, so it is not Whisper's")
        return int(token)
