"""A local Ray instance that is restricted to the loopback interface."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from mtmd.errors import Error, brief
from mtmd.extras import require

TELEMETRY_OFF_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DATA_USAGE_DISABLED": "1"}
# Despite its name, this makes Ray bind to loopback on every system, and not look for a route to 8.8.8.8.
_LOOPBACK_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def import_ray() -> Any:
    if sys.version_info >= (3, 15) and find_spec("ray") is None:
        raise Error("Ray has no build for Python 3.15; install mtmd with its ray extra under Python 3.14")
    require("ray.data", extra="ray", purpose="Ray", error=Error)
    return require("ray", extra="ray", purpose="Ray", error=Error)


@contextmanager
def local_ray(*, cpus: int | None = None) -> Iterator[None]:
    """Run a Ray on loopback for the duration of the block, with no dashboard and no usage reports."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, TELEMETRY_OFF_ENV | _LOOPBACK_ENV))
        ray = import_ray()
        if ray.is_initialized():
            raise Error("Ray is already running in this process; use that one, or shut it down first")
        try:
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # With the dashboard and the reports both off, this process still queries cloud metadata hosts.
            stack.enter_context(patch("ray._private.services.start_api_server", return_value=(None, None)))
        except (AttributeError, ImportError) as error:
            raise Error(f"Ray {ray.__version__} cannot be limited to loopback: {brief(error)}") from error
        stack.callback(ray.shutdown)
        ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level="error", log_to_driver=False)
        yield
