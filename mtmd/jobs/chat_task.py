"""The base of the tasks that run a text model."""

import os
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

from mtmd.chat.loading import ChatLoader, fingerprint_of
from mtmd.files import absolute_source, short_name


@dataclass(frozen=True, kw_only=True)
class ChatTask:
    """A `BatchTask` with a `ChatLoader`. Loaded models are excluded from pickling."""

    loader: ChatLoader

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.loader)

    def create_header(self) -> dict[str, str]:
        """Return the values that all results in one output must share."""
        return {"model": short_name(os.fspath(self.loader.source)), "fingerprint": self.fingerprint}

    def with_absolute_paths(self) -> Self:
        model = absolute_source(os.fspath(self.loader.source))
        mmproj = self.loader.mmproj and absolute_source(str(self.loader.mmproj))
        speech_model = self.loader.speech_model and absolute_source(str(self.loader.speech_model))
        loader = self.loader.with_absolute_paths()
        return replace(self, loader=replace(loader, model=model, mmproj=mmproj, speech_model=speech_model))
