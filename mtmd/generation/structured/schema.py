"""Rewrites a JSON Schema with the keywords that llguidance supports. The result is never more permissive."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from jsonpointer import JsonPointerException, resolve_pointer

from mtmd.errors import PromptError

Schema = dict[str, Any]

_MAX_DEPTH = 100
_MAX_PATTERN_LENGTH = 10_000
_MAX_PATTERN_COUNT = 16
_MAX_NORMALIZED_LENGTH = 2**20
COMBINATORS = {"allOf", "anyOf", "oneOf", "$ref"}
_APPLICATORS = "allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"
_MAP_APPLICATORS = "properties", "patternProperties", "$defs", "definitions"
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_FORMAT_FALLBACKS: dict[str, Schema] = {
    **{name: {"format": "uri"} for name in ("url", "iri", "uri-reference", "iri-reference")},
    **{f"idn-{name}": {"format": name} for name in ("email", "hostname")},
    **{f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89abAB]"} for n in range(1, 9)},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
_CLASS = r"\[(?:\\.|[^\\\[\]])++\]"
_ATOM = rf"(?:\\[^a-zA-Z0-9]|\\[dDsSwWnrt]|{_CLASS}|[^\\\[\](){{}}|.*+?^$])"  # matches one character
_GROUP_ITEM = rf"\\.|{_CLASS}|[^\\\[()]"
_LOOK_AHEAD = re.compile(rf"\^\(\?([=!])((?:{_GROUP_ITEM}|\((?:{_GROUP_ITEM})*+\))*+)\)(?![?*{{])")
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")


def normalize_schema(text: str) -> str:
    """Rewrite the JSON schema `text`. Unknown or malformed keywords are left for llguidance to reject."""
    root = json.loads(text)
    visited: dict[int, Schema] = {}

    def visit(schema: Any, depth: int) -> None:
        if not isinstance(schema, dict) or id(schema) in visited:
            return
        visited[id(schema)] = schema
        _check_limits(schema, depth)
        parts = [part for key in _APPLICATORS for part in _as_list(schema.get(key))]
        parts += [part for key in _MAP_APPLICATORS for part in _get_map(schema, key).values()]
        for part in (resolve_ref(schema, root), *parts):
            visit(part, depth + 1)

    visit(root, 1)
    for rewrite in (
        *(_infer_object_type, _cast_counts, _drop_trivial_keywords, _expand_property_names),
        *(_rewrite_format, _split_look_ahead, _rewrite_decimal, _rewrite_union, _rewrite_nullable),
    ):
        for schema in visited.values():
            rewrite(schema, root)
    if len(text := json.dumps(root)) > _MAX_NORMALIZED_LENGTH:
        raise PromptError(f"it exceeds {_MAX_NORMALIZED_LENGTH:,} characters after expanding propertyNames")
    return text


def _check_limits(schema: Schema, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise PromptError(f"it is over {_MAX_DEPTH} levels deep, where each $ref counts as one")
    patterns = schema.get("pattern"), *_get_map(schema, "patternProperties")
    if any(len(str(pattern)) > _MAX_PATTERN_LENGTH for pattern in patterns):
        raise PromptError(f"it has a pattern of over {_MAX_PATTERN_LENGTH:,} characters")
    parts = _as_list(schema.get("allOf"))
    if sum(isinstance(part, dict) and "pattern" in part for part in parts) > _MAX_PATTERN_COUNT:
        raise PromptError(f"it has over {_MAX_PATTERN_COUNT} patterns in one allOf")


def _rewrite_nullable(schema: Schema, _: Schema) -> None:
    """Rewrite OpenAPI's `nullable`, moving as few keywords as possible, since a $ref may point into them."""
    if schema.pop("nullable", None) is not True:
        return
    if nested := {key: schema.pop(key) for key in list(schema) if key in COMBINATORS or key == "const"}:
        options = _as_list(nested["anyOf"] if list(nested) == ["anyOf"] else nested)
        schema["anyOf"] = [*options, {"type": "null"}]
    for key, null in (("type", "null"), ("enum", None)):
        if key in schema and null not in _as_list(schema[key]):
            schema[key] = [*_as_list(schema[key]), null]


def _infer_object_type(schema: Schema, _: Schema) -> None:
    """In JSON Schema, `properties` without `type` also accepts non-objects."""
    if "properties" in schema and not schema.keys() & {"type", "enum", "const"}:
        schema["type"] = "object"


def _cast_counts(schema: Schema, _: Schema) -> None:
    """In JSON Schema, 12.0 is an integer."""
    for key, value in schema.items():
        is_count = key.endswith(("Length", "Items", "Properties"))
        if is_count and isinstance(value, float) and value.is_integer():
            schema[key] = int(value)


def _drop_trivial_keywords(schema: Schema, _: Schema) -> None:
    if schema.get("not") in ({}, True):
        schema["enum"] = []
        del schema["not"]
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)


def _expand_property_names(schema: Schema, root: Schema) -> None:
    if "propertyNames" not in schema:
        return
    names, values = schema["propertyNames"], schema.get("additionalProperties", True)
    names = {} if names is True else _dereference(names, root)
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    keys = names.keys() - {"type", "title", "description"} - ({"format"} if "pattern" in names else set())
    is_record = not schema.keys() & {"properties", "patternProperties"}
    if is_record and keys in ({"enum"}, {"const"}):
        schema["properties"] = {name: values for name in _list_values(names) if isinstance(name, str)}
    elif is_record and keys and (keys == {"pattern"} or keys <= {"minLength", "maxLength"}):
        length = rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        schema["patternProperties"] = {str(names.get("pattern", length)): values}
    elif keys:
        return
    del schema["propertyNames"]
    if keys:
        schema["additionalProperties"] = False


def _rewrite_format(schema: Schema, _: Schema) -> None:
    """In JSON Schema, an unknown format is only an annotation."""
    if isinstance(name := schema.get("format"), str) and name not in _FORMATS:
        del schema["format"]
        if name in _FORMAT_FALLBACKS:
            _add_constraint(schema, _FORMAT_FALLBACKS[name])


def _split_look_ahead(schema: Schema, _: Schema) -> None:
    """Convert a look-ahead at the start of `pattern` into a second pattern for the same string."""
    while isinstance(pattern := schema.get("pattern"), str) and (match := _LOOK_AHEAD.match(pattern)):
        extra_pattern = f"^(?:{match[2]})" if match[1] == "=" else _negate_prefix(match[2].removeprefix("^"))
        if not extra_pattern:
            return
        schema["pattern"] = "^" + pattern[match.end() :]
        _add_constraint(schema, {"pattern": extra_pattern})


def _negate_prefix(prefix: str) -> str | None:
    """Return a pattern for the strings that do not start with a match of `prefix`, or None if too complex."""
    if match := re.fullmatch(rf"({_ATOM})\*\$", prefix):  # only these characters
        return rf"[^{match[1]}\n]"
    if match := re.fullmatch(rf"\.\*({_ATOM})(\1)?", prefix):  # one occurrence, or two consecutive ones
        return f"^(?:{match[1]}?[^{match[1]}])*{match[1]}?$" if match[2] else f"^[^{match[1]}]*$"
    if match := re.fullmatch(rf"({_ATOM}{{0,64}})(\$?)", prefix):  # a fixed sequence of atoms
        atoms = re.findall(_ATOM, match[1])
        branches = [f"{''.join(atoms[:index])}(?:[^{atom}][\\s\\S]*)?" for index, atom in enumerate(atoms)]
        branches += [rf"{match[1]}[^\n][\s\S]*"] if match[2] else []
        return f"^(?:{'|'.join(branches)})$" if branches else None
    return None


def _rewrite_decimal(schema: Schema, _: Schema) -> None:
    """pydantic's Decimal is a number or a string. Allow only the number if the pattern has a look-around."""
    options = [option for option in _as_list(schema.get("anyOf")) if isinstance(option, dict)]
    types = [option.get("type") for option in options[:2]]
    if types == ["number", "string"] and _LOOK_AROUND.search(str(options[1].get("pattern"))):
        # Unsatisfiable, but still a string, so that an enclosing oneOf does not appear disjoint.
        options[1].update(pattern="", minLength=1, maxLength=0)


def _rewrite_union(schema: Schema, root: Schema) -> None:
    """Convert a oneOf of objects to anyOf by requiring a discriminator property with disjoint values."""
    if "oneOf" not in schema or "anyOf" in schema:
        return
    options = [_list_objects(option, root) for option in _as_list(schema["oneOf"])]
    if not (options and all(options)):
        return
    for tag in _get_map(options[0][0], "properties"):
        values = [
            [_list_values(_dereference(_get_map(variant, "properties").get(tag), root)) for variant in option]
            for option in options
        ]
        if not all(map(all, values)):
            continue
        sets = [{value for group in option for value in group} for option in values]
        if len(set().union(*sets)) == sum(map(len, sets)):
            for variant in (variant for option in options for variant in option):
                if tag not in (required := _as_list(variant.get("required", []))):
                    variant["required"] = [*required, tag]
            schema["anyOf"] = schema.pop("oneOf")
            return


def _list_objects(schema: Any, root: Schema, depth: int = 2) -> list[Schema]:
    """Return the object schemas among which `schema` chooses, or [] if it may accept a non-object."""
    schema = _dereference(schema, root)
    if not isinstance(schema, dict):
        return []
    if schema.get("type") == "object":
        return [schema]
    nested = _as_list(schema.get("oneOf") or schema.get("anyOf") or []) if depth else []
    groups = [_list_objects(option, root, depth - 1) for option in nested]
    return [variant for group in groups for variant in group] if all(groups) else []


def _list_values(schema: Any) -> list[Any]:
    """Return the values of `const` or `enum` if all are scalars, or else []."""
    if not isinstance(schema, dict):
        return []
    values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))
    return [] if any(isinstance(value, dict | list) for value in values) else values


def _dereference(schema: Any, root: Schema) -> Any:
    is_bare_ref = isinstance(schema, dict) and schema.keys() <= {"$ref", "title", "description", "default"}
    return resolve_ref(schema, root) if is_bare_ref and "$ref" in schema else schema


def resolve_ref(schema: Schema, root: Mapping[str, Any]) -> Any:
    """Return the subschema of `root` that the $ref of `schema` points to, or None."""
    document, _, pointer = unquote(str(schema.get("$ref"))).partition("#")
    with suppress(JsonPointerException, ValueError):
        return None if document else resolve_pointer(root, pointer)
    return None


def _add_constraint(schema: Schema, constraint: Schema) -> None:
    schema["allOf"] = [*_as_list(schema.get("allOf", [])), constraint]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _get_map(schema: Schema, key: str) -> Schema:
    return value if isinstance(value := schema.get(key), dict) else {}
