"""Export of answers to CSV or Parquet, with columns derived from the replies' JSON schema."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from mtmd.extras import parquet
from mtmd.files import as_utf8
from mtmd.generation.structured.schema import resolve_ref
from mtmd.jobs.answer_store import AnswerStore
from mtmd.jobs.journal.state import Entry
from mtmd.jobs.table_output import replacing_table, write_csv
from mtmd.output import Output

TABLE_SUFFIXES = ".csv", ".parquet"
_ROW_GROUP_SIZE = 4096
_encode_json = json.JSONEncoder(ensure_ascii=False).encode
_ARROW_TYPES = {"integer": "int64", "number": "float64", "boolean": "bool"}
_FIXED_COLUMNS = "name", "text", "finish_reason"
ColumnType = str | list["ColumnType"] | dict[str, "ColumnType"]
"""A JSON type's name, a list of the item type, or a dict of field types. "json" is any mixed type."""

_MAX_SCHEMA_DEPTH = 32
_MAX_SCHEMA_NODES = 10_000
_SCALAR_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class Column(NamedTuple):
    name: str
    field: str | None
    """The reply's key, or None for the whole of a reply that is not an object."""
    dtype: ColumnType

    def get_value(self, data: Any) -> Any:
        return data if self.field is None else data.get(self.field) if isinstance(data, dict) else None


def build_columns(schema: Mapping[str, Any] | None) -> list[Column]:
    """Return a column for each field of `schema`. A name that is already in use gets the prefix `data.`."""
    if schema is None:
        return []
    dtype = _TypeResolver(schema).resolve([schema], ())
    if not isinstance(dtype, dict):
        return [Column("data", None, dtype)]
    columns, used_names = [], {*_FIXED_COLUMNS, "error"}
    for field, field_type in dtype.items():
        name = field
        while not name or name.casefold() in used_names:  # SQL ignores case
            name = f"data.{name}"
        used_names.add(name.casefold())
        columns.append(Column(name, field, field_type))
    return columns


class _TypeResolver:
    """Maps schemas to column types. A recursive or excessively large schema becomes "json"."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root, self._node_count = root, 0

    def resolve(self, schemas: list[Any], ancestors: tuple[int, ...]) -> ColumnType:
        variants = [variant for schema in schemas for variant in self._expand(schema, ancestors)]
        types = {name for variant in variants for name in _get_json_types(variant) or {"json"}} - {"null"}
        lineage = *ancestors, *map(id, variants)
        if types == {"array"} and not any("prefixItems" in variant for variant in variants):
            return [self.resolve([variant.get("items") for variant in variants], lineage)]
        is_open = any(v.get("additionalProperties") or v.get("patternProperties") for v in variants)
        if types == {"object"} and not (is_open and ancestors):
            property_maps = [variant.get("properties", {}) for variant in variants]
            names = dict.fromkeys(name for properties in property_maps for name in properties)
            by_name = {name: [p[name] for p in property_maps if name in p] for name in names}
            return {name: self.resolve(by_name[name], lineage) for name in names} or "json"
        types -= {"integer"} if "number" in types else set()
        return types.pop() if len(types) == 1 and types <= set(_SCALAR_TYPES.values()) else "json"

    def _expand(self, schema: Any, ancestors: tuple[int, ...]) -> list[Mapping[str, Any]]:
        """Return the non-null variants of `schema`, with `$ref` and the combinators expanded."""
        self._node_count += 1
        is_too_large = len(ancestors) > _MAX_SCHEMA_DEPTH or self._node_count > _MAX_SCHEMA_NODES
        if is_too_large or not isinstance(schema, dict) or id(schema) in ancestors:
            return [{}]
        subschemas = [subschema for key in ("anyOf", "oneOf", "allOf") for subschema in schema.get(key, ())]
        subschemas += [resolve_ref(schema, self._root)] if "$ref" in schema else []
        variants = [v for subschema in subschemas for v in self._expand(subschema, (*ancestors, id(schema)))]
        if not _get_json_types(schema):
            return variants if subschemas else [schema]
        # In a typed schema, a subschema without a type only adds constraints.
        return [] if _get_json_types(schema) == {"null"} else [schema, *filter(_get_json_types, variants)]


def _get_json_types(schema: Mapping[str, Any]) -> set[str]:
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return {_SCALAR_TYPES.get(type(value), "json") for value in values}
    types = schema.get("type", "object" if "properties" in schema else ())
    return {types} if isinstance(types, str) else set(types)


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def write_answers(table: Output, store: AnswerStore, columns: Sequence[Column]) -> None:
    dtypes: dict[str, ColumnType] = dict.fromkeys(_FIXED_COLUMNS, "string")
    dtypes |= {column.name: column.dtype for column in columns}
    if is_parquet(Path(table.path)) or store.get_failed_names():
        dtypes["error"] = "string"
    rows = (
        entry | {column.name: column.get_value(entry.get("data")) for column in columns}
        for entry in store.iter_entries()
    )
    if is_parquet(Path(table.path)):
        _write_parquet(table, dtypes, rows, store.header)
    else:
        write_csv(table, dtypes, ([_to_csv_cell(row.get(name, "")) for name in dtypes] for row in rows))


def _to_csv_cell(value: Any) -> Any:
    return _encode_json(value) if isinstance(value, list | dict) else value


def _write_parquet(table: Output, dtypes: ColumnType, rows: Iterable[Entry], header: Entry) -> None:
    module = parquet()
    import pyarrow

    def to_arrow_type(dtype: ColumnType) -> Any:
        if isinstance(dtype, dict):
            return pyarrow.struct({as_utf8(name): to_arrow_type(field) for name, field in dtype.items()})
        if isinstance(dtype, list):
            return pyarrow.list_(to_arrow_type(dtype[0]))
        return pyarrow.type_for_alias(_ARROW_TYPES.get(dtype, "string"))

    schema = pyarrow.schema(to_arrow_type(dtypes), metadata={"mtmd": json.dumps(header)})
    coerced_rows = (_coerce_value(row, dtypes, row["name"]) for row in rows)
    with (
        replacing_table(table) as temporary,
        temporary.open("wb") as file,
        module.ParquetWriter(file, schema) as writer,
    ):
        for row_group in batched(coerced_rows, _ROW_GROUP_SIZE):
            writer.write_table(pyarrow.Table.from_pylist(row_group, schema))


def _coerce_value(value: Any, dtype: ColumnType, name: str) -> Any:
    if value is None:
        return None
    if isinstance(dtype, dict) and isinstance(value, dict):
        return {as_utf8(key): _coerce_value(value.get(key), child, name) for key, child in dtype.items()}
    if isinstance(dtype, list) and isinstance(value, list):
        return [_coerce_value(child, dtype[0], name) for child in value]
    if dtype == "json" or (dtype == "string" and isinstance(value, str)):
        return as_utf8(_encode_json(value) if dtype == "json" else value)
    if dtype == "boolean" and isinstance(value, bool):
        return value
    if type(value) in (int, float) and dtype == "integer" and abs(value) < 2**63 and value == int(value):
        return int(value)
    if type(value) in (int, float) and dtype == "number" and abs(value) < 1e308:
        return float(value)
    warnings.warn(f"{name}: {value!r:.40} does not fit its column, and is only in `text`", stacklevel=2)
    return None
