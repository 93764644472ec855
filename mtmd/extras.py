"""Optional dependencies."""

import importlib
from types import ModuleType

from mtmd.errors import Error, Hint


def require(module: str, *, extra: str, purpose: str, error: type[Error]) -> ModuleType:
    """Import an optional module, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        install = Hint("in mtmd's source folder, run {}", "install", f'".[{extra}]"')
        raise error(f"{purpose} needs the {extra} extra", install, Hint("send {}", "format")) from cause


def parquet() -> ModuleType:
    return require("pyarrow.parquet", extra="parquet", purpose="a Parquet file", error=Error)
