"""A family's settings table: each setting's keys in both checkpoint formats, for reading and writing."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from typing import Any

from mtmd.checkpoint.formats.interface import MAX_COUNT, REQUIRED, Checkpoint, CheckpointFormat, Settings
from mtmd.checkpoint.formats.weight_map import WeightMap
from mtmd.config import Config
from mtmd.errors import CheckpointError
from mtmd.settings import SettingsGroup

Keys = str | tuple[str, ...]
VISION_ONLY_SUFFIX = "_vision_model"
_UNSET: Any = object()


@dataclass(frozen=True)
class Setting:
    """A setting's JSON and GGUF keys. Of several, the first one present is read, and the first is written.

    A default, `read` or `write` may be a function, which receives the other settings by name: `s["width"]`.
    """

    json: Keys | None = None
    gguf: Keys | None = None
    default: Any = REQUIRED
    _: KW_ONLY
    gguf_default: Any = _UNSET
    """The default for a key that llama.cpp's converter omits, if it differs from `default`."""
    saved_as: Keys | None = None
    """The JSON keys to write, if not the first."""
    max_value: int | None = None
    """If set, the value is validated as a count up to this limit before other entries compute with it."""
    only_if: str | None = None
    """The name of another entry. If that one is false, this one's value is `otherwise`."""
    otherwise: Any = None
    read: Any = _UNSET
    """Overrides the stored value. A `SettingsGroup` subclass is built from its fields' entries."""
    write: Any = _UNSET
    """The value to store, if not the config's setting of this name. None stores nothing."""

    def get_keys(self, form: CheckpointFormat) -> tuple[str, ...]:
        return _as_tuple(self.gguf if form == "gguf" else self.json)


Count = partial(Setting, max_value=MAX_COUNT)


class SettingsTable:
    """`Setting` entries, named after a config's settings or the stored values that those are computed from.

    An entry overrides only the fields that it sets in `bases`. A bare value means `Setting(read=value)`.
    `supported` maps JSON keys to their only supported value, or to None to remove a base's restriction.
    """

    def __init__(
        self,
        *bases: "SettingsTable",
        defaults: Mapping[str, Any] | None = None,
        supported: Mapping[str, Any] | None = None,
        **entries: Any,
    ) -> None:
        self.entries: dict[str, Setting] = {}
        self.supported: dict[str, Any] = {}
        for base in bases:
            self._add_entries(base.entries, base.supported)
        self._add_entries(entries, supported or {})
        for name, default in (defaults or {}).items():
            self.entries[name] = replace(self.entries[name], default=default)

    def read(self, checkpoint: Checkpoint, family: str) -> Config:
        reader = SettingsReader(self.entries, checkpoint)
        for key, expected in self.supported.items():
            if expected is not None and key in reader.settings.values:
                reader.settings.require_value(key, reader.evaluate(expected))
        return Config(family=family, **{part: reader[part] for part in ("preprocessing", "tower", "head")})

    def serialize(self, config: Config, form: CheckpointFormat) -> dict[str, Any]:
        """The inverse of `read`. Nested JSON keys are dotted."""
        settings, stored = config.settings(), {}
        for name, entry in self.entries.items():
            value = settings.get(name) if entry.write is _UNSET else entry.write
            value = value(settings) if callable(value) else value
            uses_first_key = form == "gguf" or entry.saved_as is None
            keys = entry.get_keys(form)[:1] if uses_first_key else _as_tuple(entry.saved_as)
            if value is not None:
                stored.update(dict.fromkeys(keys, value))
        return stored

    def _add_entries(self, entries: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
        self.supported.update(supported)
        for name, argument in entries.items():
            entry = argument if isinstance(argument, Setting) else Setting(read=argument)
            explicit = {k: v for k, v in vars(entry).items() if v is not getattr(Setting, k)}
            self.entries[name] = replace(self.entries.get(name, entry), **explicit)


class SettingsReader:
    """Reads a checkpoint's settings lazily, by the names of a table's entries."""

    def __init__(self, entries: Mapping[str, Setting], checkpoint: Checkpoint) -> None:
        self._entries, self.checkpoint, self.settings = entries, checkpoint, checkpoint.settings
        tree = self.settings.tree or {}
        # In early CLIP files, `vision_config_dict` overrides `vision_config`.
        if not isinstance(vision := tree.get("vision_config_dict") or tree.get("vision_config") or {}, dict):
            raise CheckpointError("vision_config must be a JSON object")
        vision = dict(tree) if is_vision_only(self.settings) else vision
        if tree.get("vision_config_dict") or is_vision_only(self.settings):
            self.settings = Settings.from_tree({**tree, "vision_config": vision})

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        if entry.only_if and not self[entry.only_if]:
            return self.evaluate(entry.otherwise)
        value = self.get_stored(name) if entry.read is _UNSET else self.evaluate(entry.read)
        if entry.max_value is None:
            return value
        key = (*entry.get_keys(self.checkpoint.format), name)[0]
        return Settings({key: value}).get_count(key, max_value=entry.max_value)

    def get_stored(self, name: str) -> Any:
        """Return the value of the entry `name` in the file, or else its default."""
        entry, form = self._entries[name], self.checkpoint.format
        default = entry.gguf_default if form == "gguf" and entry.gguf_default is not _UNSET else entry.default
        value = self.settings.get(*entry.get_keys(form), default=REQUIRED if default is REQUIRED else None)
        return self.evaluate(default) if value is None else value

    def get_list(self, name: str) -> tuple[Any, ...]:
        if not isinstance(value := self[name], tuple):
            raise CheckpointError(f"{self._entries[name].get_keys(self.checkpoint.format)[0]} must be a list")
        return value

    def evaluate(self, value: Any) -> Any:
        if isinstance(value, type):
            return self.build_part(value)
        return value(self) if callable(value) else value

    def build_part[P: SettingsGroup](self, part_class: type[P]) -> P:
        return part_class(**{f.name: self[f.name] for f in fields(part_class) if f.name in self._entries})

    def get_stored_names(self, tensor: str) -> list[str]:
        """Return the stored names of `tensor`, from the `WeightMap` in the entry `tensors`."""
        weight_map: WeightMap = self["tensors"]
        return weight_map.get_stored_names(tensor, self.checkpoint)

    def get_shape(self, tensor: str) -> tuple[int, ...]:
        return self.checkpoint.get_shape(*self.get_stored_names(tensor))

    def has_tensor(self, tensor: str) -> bool:
        return self.get_stored_names(tensor)[0] in self.checkpoint.names

    def count_rows(self, tensor: str) -> int:
        """Count the rows of `tensor`, for a size that the settings omit or may declare wrongly."""
        shapes = {name: self.checkpoint.get_shape(name) for name in self.get_stored_names(tensor)}
        if not all(shapes.values()):
            raise CheckpointError(f"the tensor {min(shapes, key=shapes.__getitem__)} is a scalar")
        return sum(shape[0] for shape in shapes.values())


def is_vision_only(settings: Settings) -> bool:
    """Detect a SigLIP or CLIP saved without its text encoder, whose settings are at the top level."""
    return str(settings.values.get("model_type")).endswith(VISION_ONLY_SUFFIX)


def _as_tuple(keys: Keys | None) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else keys or ()
