"""What a folder says about itself: its version, its model and its settings."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mtmd.config import Config
from mtmd.errors import CheckpointError, MediaError, brief
from mtmd.files import StrPath, exists
from mtmd.formats import INDEX_FORMAT
from mtmd.output import INTERNAL, write_whole

FILE = "mtmd.json"
STORAGE = "dtype", "precision"
"""The settings in which vectors may differ, and still be compared."""
ORIGIN_FIELDS = "source", "revision", "lineage", "lora"
_WAY_OUT = "use the same, or do without that folder"
_SHAPE = "family", "width", "ffn_width", "out_width", "patch_size", "position_table"


def is_folder_of_embeddings(path: StrPath) -> bool:
    return exists(Path(path, FILE))


@dataclass(frozen=True)
class Manifest:
    """The contents of a folder's mtmd.json."""

    model: str
    fingerprint: str
    settings: dict[str, Any]
    """The caller's choices that change the stored values."""
    config: dict[str, Any]
    source: str | None = None
    """Where the model was loaded from, if the folder says."""
    revision: str | None = None
    lineage: str | None = None
    lora: str | None = None
    folder: Path | None = field(default=None, compare=False)
    """Where this was read from."""
    version: int = field(default=INDEX_FORMAT.version, compare=False)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            stored = json.loads((folder / FILE).read_bytes())
            if stored["format"] != INDEX_FORMAT.name:
                raise ValueError(f"its format is {stored['format']!r:.40}")
            if (version := INDEX_FORMAT.check_version(stored["version"], MediaError, folder)) < 3:
                _upgrade_manifest(stored)
            settings, config = {**stored["settings"]}, {**stored["config"]}
            origin = {key: stored.get(key) and str(stored[key]) for key in ORIGIN_FIELDS}
            model, fingerprint = str(stored["model"]), stored["fingerprint"]
            return cls(model, fingerprint, settings, config, **origin, folder=folder, version=version)
        except (FileNotFoundError, NotADirectoryError) as error:
            cause = f"not a folder of embeddings: it has no {FILE}" if folder.exists() else "no such folder"
            raise MediaError(f"{folder}: {cause}") from error
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise MediaError(f"{folder / FILE} is damaged: {brief(error)}") from error

    def write(self, folder: Path) -> None:
        content = {**INDEX_FORMAT.to_header(), **asdict(self), "version": INDEX_FORMAT.version}
        del content["folder"]
        with write_whole(folder / FILE, INTERNAL) as draft:
            draft.write_text(json.dumps(content, indent=1))

    @property
    def location(self) -> str:
        return self.source or self.model

    def fits(self, config: Config) -> bool:
        """Say whether a checkpoint has the shape of this folder's model."""
        now = config.settings()
        return all(now.get(name) == self.config.get(name) for name in _SHAPE)

    def overrides_for(self, config: Config) -> dict[str, Any]:
        """Return what gives a checkpoint this folder's settings, though the defaults may have changed."""
        now = config.rounded() if self.fits(config) else {}
        limits = {name for name in now if name.endswith("_pixels")}  # a retriever has its own
        return {
            name: value
            for name, value in self.config.items()
            if value is not None and now.get(name) is not None and (now[name] != value or name in limits)
        }

    def refuse_other(self, wanted: "Manifest", *, ignoring: Collection[str] = ()) -> None:
        """Only stored settings are compared, so that a later release may add more."""
        if wanted.fingerprint != self.fingerprint:
            raise CheckpointError(
                f"{self.folder} was made with another model, {self.model}, whose weights differ from "
                f"those of {wanted.model}; {_WAY_OUT}"
            )
        now = wanted.config | wanted.settings
        for name, value in (self.config | self.settings).items():
            if now.get(name) != value and name not in ignoring:
                raise CheckpointError(
                    f"{self.folder} was made with other settings: "
                    f"{name} was {value}, and is now {now.get(name)}; {_WAY_OUT}"
                )


def _upgrade_manifest(manifest: dict[str, Any]) -> None:
    """Complete a manifest of version 1 or 2, so that its index resumes with the settings that made it."""
    settings, config = manifest["settings"], manifest["config"]
    settings.setdefault("pool", None)
    config |= {"do_resize": True, "video_do_resize": True}
    if "soft_tokens" in config:
        config["most_soft_tokens"] = 1  # no cap
    if not settings.pop("max_tokens_only_shrinks", False) and config["max_pixels"]:
        lifted = (settings["max_tokens"] or 0) * (config["patch_size"] * config["merge_size"]) ** 2
        config["max_pixels"] = max(config["max_pixels"], min(lifted, 2**31 - 1))
