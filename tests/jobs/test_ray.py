"""Ray with real workers. It is started only through `local_ray`, which binds it to loopback."""

import ipaddress
import pickle
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import mtmd
from mtmd.checkpoint.loading.loader import Loader
from mtmd.jobs.ray_runner import RayRunner
from tests.support import GOLDEN, ROCKET, TALL, WIDE, needs, relative_error
from tests.tools import folders


def test_encode_stage_pickles_without_its_encoder(tiny_gguf, encoder):
    stage = mtmd.EncodeStage(tiny_gguf, column="media", load_options={"precision": "float32"})
    cells = [str(WIDE), "absent.png", TALL.read_bytes(), np.asarray(mtmd.read_image(WIDE))]
    batch = stage({"media": cells, "label": [1, 2, 3, 4]})
    assert batch["label"] == [1, 2, 3, 4]
    assert list(batch["error"]) == ["", "absent.png: no such file", "", ""]
    for row, image in ((0, WIDE), (2, TALL), (3, WIDE)):
        assert relative_error(mtmd.Embedding.load(batch["embedding"][row]), encoder.encode(image)) < 1e-5
    assert len(pickled := pickle.dumps(stage)) < 2000
    assert pickle.loads(pickled)({"media": cells[:1]})["error"][0] == ""


@needs("ray")
def test_local_ray_binds_to_loopback_and_can_be_joined(tiny_gguf, tmp_path):
    with mtmd.local_ray(cpus=2):
        import ray

        flags = "-m", tiny_gguf, "-o", tmp_path / "out", "--ray", ray.get_runtime_context().gcs_address
        assert folders.start("embed", WIDE, *flags, "--precision", "float32").wait() == 0
        listening = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                assert not any(argument.endswith("dashboard.py") for argument in process.cmdline())
                listening += [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert relative_error(mtmd.open_embeddings(tmp_path / "out")[WIDE], np.load(GOLDEN / "wide.npy")) < 1e-3


@needs("ray")
def test_ray_run_with_killed_driver_and_worker_matches_clean_run(shell, tiny_gguf, tmp_path):
    valid_names = folders.fill(tmp_path / "in", 600, broken_every=140, side=224)
    command, output = ["embed", tmp_path / "in", "-m", tiny_gguf, "--precision", "float32"], tmp_path / "out"
    shell("mtmd", *command, "-o", tmp_path / "clean")
    command += ["-o", output, "--ray", "--ray-workers", 2]

    child = folders.start(*command)
    folders.wait_for_more(child, output)
    folders.kill_with_its_children(child)

    child = folders.start(*command)
    folders.wait_for_more(child, output)
    workers = folders.ray_workers(child)
    workers[0].kill()
    assert len(workers) == 2
    assert folders.lines_in(output) < len(valid_names)
    assert child.wait() == 1  # because of the invalid images
    assert folders.lines_in(output) == len(valid_names)
    folders.assert_same_set(output, tmp_path / "clean")


@needs("ray")
def test_job_uses_free_cpus_and_waits_on_a_full_cluster(tiny_gguf, tmp_path):
    with mtmd.local_ray(cpus=2):
        import ray

        def occupy_cpu():
            actor = ray.remote(num_cpus=1)(type("Other", (), {"start": lambda _: None})).remote()
            ray.get(actor.start.remote())
            return actor

        flags = "-m", tiny_gguf, "-o", tmp_path, "--ray", ray.get_runtime_context().gcs_address
        actors = [occupy_cpu()]
        assert folders.start("embed", ROCKET, *flags).wait(300) == 0
        actors.append(occupy_cpu())
        command = sys.executable, "-m", "mtmd", "embed", WIDE, TALL, *flags, "--ray-workers", "2"
        child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert any("waiting" in line for line in child.stderr)
        ray.kill(actors.pop())  # one of the two workers then does all the work
        child.communicate(timeout=300)
    assert child.returncode == 0
    assert len(mtmd.open_embeddings(tmp_path)) == 3


def create_fake_cluster(total, free):
    state = SimpleNamespace(available_resources_per_node=lambda: dict(enumerate(free)))
    nodes = [{"Alive": True, "Resources": node} for node in total]
    return SimpleNamespace(nodes=lambda: nodes, _private=SimpleNamespace(state=state))


@pytest.mark.parametrize(
    ("free", "workers", "threads", "allocation"),
    [
        ([16, 16], None, None, (2, 16, 0)),
        ([16, 1], None, None, (2, 8, 0)),
        ([6, 0], None, None, (1, 6, 0)),
        ([9, 5], None, 4, (3, 4, 0)),
        ([9, 5], 4, None, (4, 3, 0)),
    ],
)
def test_workers_share_the_free_cpus(free, workers, threads, allocation):
    ray = create_fake_cluster([{"CPU": 16}] * 2, [{"CPU": cpus} for cpus in free])
    assert RayRunner("head", workers)._allocate_workers(ray, Loader(threads=threads)) == allocation


def test_cluster_may_scale_from_zero_but_worker_must_fit_a_node():
    with pytest.warns(UserWarning, match="0 of 3 workers of 8 CPUs.*waiting"):
        allocation = RayRunner("head", 3)._allocate_workers(
            create_fake_cluster([{}], [{}]), Loader(threads=8, device="cuda")
        )
    assert allocation == (3, 8, 1)
    with pytest.raises(mtmd.Error, match="largest node has 4 CPUs"):
        RayRunner("head", 3)._allocate_workers(create_fake_cluster([{"CPU": 4}], [{}]), Loader(threads=8))


def test_missing_ray_on_python_315_names_the_cause(monkeypatch):
    monkeypatch.setattr("mtmd.jobs.local_ray.sys", SimpleNamespace(version_info=(3, 15, 0)))
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(mtmd.Error, match=r"no build for Python 3\.15.*under Python 3\.14"), mtmd.local_ray():
        pass


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_each_worker_uses_the_gpu_that_ray_assigns(device):
    assert RayRunner("head", None)._choose_worker_device(Loader(device=device)) == "cuda"


def test_local_ray_is_limited_to_the_requested_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    loader = Loader(device="cuda:1")
    assert RayRunner("local", None)._select_visible_gpus(loader) == {"CUDA_VISIBLE_DEVICES": "6"}
    assert RayRunner("local", None)._choose_worker_device(loader) == "cuda"
    with pytest.raises(mtmd.Error, match="a Ray cluster assigns GPUs itself"):
        RayRunner("head", None)._select_visible_gpus(loader)
