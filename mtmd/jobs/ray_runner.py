"""`--ray`. Workers read the files and run the models, and the driver alone writes the results."""

import logging
import math
import os
import pickle
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray

from mtmd.checkpoint.loading.loader import Loader
from mtmd.errors import CheckpointError, Error, Hint, advised, brief, caught
from mtmd.jobs.journal.inputs import JobInput
from mtmd.jobs.local_ray import TELEMETRY_OFF_ENV, import_ray, local_ray
from mtmd.jobs.task import BatchTask, run_task
from mtmd.media.opener import Opener
from mtmd.preprocess.preprocessor import Media

_LOCAL = "local"
_MAX_BATCH_SIZE = 16

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class RayRunner:
    """Runs tasks on the Ray cluster at `address`, or on a new local instance if that is "local"."""

    address: str
    workers: int | None

    def run[Result](
        self, task: BatchTask[Result], opener: Opener, items: Sequence[JobInput]
    ) -> Generator[tuple[JobInput, Result | Error], None, None]:
        """Yield the results in any order."""
        rows = [{"item": pickle.dumps(item)} for item in items]
        with self._connect(task.loader) as ray:
            for batch in self._build_dataset(ray, task, opener, rows).iter_batches(batch_size=None):
                if "failure" in batch:
                    raise pickle.loads(batch["failure"][0]).about("on a Ray worker")
                yield from map(pickle.loads, batch["result"])

    @contextmanager
    def _connect(self, loader: Loader) -> Iterator[Any]:
        cpus = max(torch.get_num_threads(), (self.workers or 1) * (loader.threads or 1))
        log_level = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")}
        with (
            patch.dict(os.environ, TELEMETRY_OFF_ENV | log_level | self._select_visible_gpus(loader)),
            redirect_stdout(sys.stderr),
        ):
            try:
                # `ray.init("local")` would start one with Ray's own defaults.
                with local_ray(cpus=cpus) if self.address == _LOCAL else _join_cluster(self.address):
                    yield import_ray()
            except Error:
                raise
            except Exception as error:  # Ray's errors, its transport's and the system's share no base class
                raise Error(f"Ray failed: {brief(error)}; run again to resume") from error

    def _select_visible_gpus(self, loader: Loader) -> dict[str, str]:
        """Return the environment that limits a local Ray to the GPU that `loader.device` names, if any."""
        kind, _, index = str(loader.device).partition(":")
        if kind != "cuda" or not index.isdecimal() or (self.address != _LOCAL and not int(index)):
            return {}
        if self.address != _LOCAL:
            raise Error(f"cannot select device {loader.device}: a Ray cluster assigns GPUs itself; use cuda")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        selected = index if visible is None else "".join(visible.split(",")[int(index) :][:1])
        return {"CUDA_VISIBLE_DEVICES": selected}

    def _choose_worker_device(self, loader: Loader) -> str | int | torch.device | None:
        """Return a worker's device. Ray makes only the assigned GPU visible to each worker."""
        return "cuda" if str(loader.device).startswith("cuda") else loader.device

    def _build_dataset(self, ray: Any, task: BatchTask[Any], opener: Opener, rows: list[Any]) -> Any:
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        ray.data.DataContext.get_current().enable_progress_bars = False
        workers, threads, gpus = self._allocate_workers(ray, task.loader)
        batch_size = min(_MAX_BATCH_SIZE, math.ceil(len(rows) / workers))
        device = self._choose_worker_device(task.loader)
        loader = replace(task.loader, device=device, threads=threads, progress=False)
        remote_task = replace(task.with_absolute_paths(), loader=loader)
        block_count = math.ceil(len(rows) / batch_size)
        return ray.data.from_items(rows, override_num_blocks=block_count).map_batches(
            _Worker,
            fn_constructor_args=(remote_task, opener, task.fingerprint),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=min(workers, block_count)),
            num_cpus=threads,
            num_gpus=gpus,
        )

    def _allocate_workers(self, ray: Any, loader: Loader) -> tuple[int, int, int]:
        """Return the number of workers, and the threads and GPUs of each."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        # A cluster that scales from zero has no such node yet.
        has_gpus = "cuda" in str(loader.device) or any(node.get("GPU") for node in nodes)
        gpus = int(loader.device != "cpu" and has_gpus)
        max_cpus = int(max((node["CPU"] for node in nodes), default=0))
        if nodes and (loader.threads or 1) > max_cpus:  # Ray would wait indefinitely
            raise Error(f"the Ray cluster's largest node has {max_cpus} CPUs", Hint("lower {}", "threads"))
        free = nodes if self.address == _LOCAL else ray._private.state.available_resources_per_node().values()
        free = [node for node in free if node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= gpus]

        def get_capacity(threads: int) -> int:
            return sum(int(min(node["CPU"] // threads, node["GPU"] if gpus else math.inf)) for node in free)

        default_workers = get_capacity(loader.threads or 1) if gpus or loader.threads else len(free)
        workers = self.workers or max(1, default_workers)
        threads = loader.threads or next((n for n in range(max_cpus, 1, -1) if get_capacity(n) >= workers), 1)
        if get_capacity(threads) < workers:
            message = (
                f"the Ray cluster has capacity for {get_capacity(threads)} of {workers} workers of "
                f"{threads} CPUs and {gpus} GPUs; the others are waiting for resources"
            )
            warnings.warn(advised(message, Hint("see {}", "workers"), Hint("{}", "threads")), stacklevel=2)
        return workers, threads, gpus


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    ray = import_ray()
    ray.init(address, logging_level="error", log_to_driver=False)
    try:
        yield
    finally:
        ray.shutdown()


@dataclass
class _Worker:
    task: BatchTask[Any]
    opener: Opener
    fingerprint: str

    def __call__(self, batch: Columns) -> dict[str, Any]:
        self.opener.raise_pillow_limit()
        items = list(map(pickle.loads, batch["item"]))
        media_items = open_cells((item.location for item in items), self.opener)
        try:
            if self.task.fingerprint != self.fingerprint:
                raise CheckpointError("the model's weights differ from those on the driver")
            results = list(map(pickle.dumps, run_task(self.task, zip(items, media_items, strict=True))))
        except Error as error:  # returned as a row, because Ray would print a traceback
            return {"failure": to_object_array([pickle.dumps(error)])}
        return {"result": to_object_array(results)}


def open_cells(cells: Iterable[Any], opener: Opener) -> Iterator[Media | Error]:
    """Open the cells that are paths, and pass the others through as media."""
    return caught(
        lambda cell: opener.one(os.fsdecode(cell)) if isinstance(cell, str | os.PathLike) else cell, cells
    )


def to_object_array(cells: Iterable[object]) -> NDArray[Any]:
    """Return an array of dtype object, because NumPy's bytes dtype strips trailing zeros."""
    return np.array(list(cells), dtype=object)
