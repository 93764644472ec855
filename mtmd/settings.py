"""A group of settings that validates its values, and is read and replaced by flat names."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, fields, replace
from typing import Any, Literal, Self, get_args, get_origin

from mtmd.errors import CheckpointError

_MAX_INT = 2**31 - 1
_MAX_FLOAT = 3e38


@dataclass(frozen=True, kw_only=True)
class SettingsGroup:
    """Each field is a setting or a nested group. An integer field's metadata may set its minimum.

    Numbers, booleans and literals are validated here by their annotations. A subclass validates its tuples.
    """

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (value is None and field.default is None) and (expected := _check_value(field, value)):
                raise build_setting_error(field.name, expected, value)

    def settings(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, SettingsGroup):
                values |= value.settings()
            elif value is not None:
                values[field.name] = value
        return values

    def replace_settings(self, settings: Mapping[str, Any]) -> Self:
        changes: dict[str, Any] = {}
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), SettingsGroup):
                changes[field.name] = value.replace_settings(settings)
            elif field.name in settings:
                changes[field.name] = settings[field.name]
        return replace(self, **changes)


def build_setting_error(name: str, expected: str, value: object) -> CheckpointError:
    return CheckpointError(f"{name} must be {expected}, not {value!r:.200}")


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _MAX_FLOAT


def _check_value(field: Field[Any], value: Any) -> str | None:
    """Return a description of the expected value, or None if `value` is valid."""
    annotation = get_args(field.type)[0] if type(None) in get_args(field.type) else field.type
    if get_origin(annotation) is Literal:
        return None if value in get_args(annotation) else f"one of {', '.join(get_args(annotation))}"
    if annotation is int:
        minimum = field.metadata.get("min", 1)
        is_valid = type(value) is int and minimum <= value <= _MAX_INT
        return None if is_valid else f"an integer from {minimum} to {_MAX_INT}"
    if annotation is float:
        return None if is_number(value) and value > 0 else "a positive number"
    if annotation is bool:
        return None if isinstance(value, bool) else "true or false"
    return None
