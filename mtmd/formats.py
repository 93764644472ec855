"""The stored formats, and the one check of their versions. docs/formats.md describes them."""

from typing import NamedTuple

from mtmd.errors import Error


class StoredFormat(NamedTuple):
    name: str
    version: int
    """The version that this release writes. It reads every version from 1 up to this one."""

    def check_version(self, version: object, error_type: type[Error] = Error, source: object = None) -> int:
        """Return `version` as an integer, or raise `error_type` with `source` as the message's prefix."""
        if str(version) not in map(str, range(1, self.version + 1)):
            error = error_type(f"format version {version!s:.20} needs a newer mtmd")
            raise error if source is None else error.about(source)
        return int(str(version))

    def to_header(self) -> dict[str, str | int]:
        return {"format": self.name, "version": self.version}


EMBEDDING_FORMAT = StoredFormat("mtmd-embedding", 3)
INDEX_FORMAT = StoredFormat("mtmd-embeddings", 4)
VECTOR_TABLE_FORMAT = StoredFormat("mtmd-vectors", 2)
ANSWERS_FORMAT = StoredFormat("mtmd-answers", 4)
PAGES_FORMAT = StoredFormat("mtmd-pages", 2)
TRANSCRIPTS_FORMAT = StoredFormat("mtmd-transcripts", 2)
SAVED_MODEL_FORMAT = StoredFormat("mtmd-model", 3)
