"""Encode in a Ray Data pipeline. It needs the ray extra."""

from pathlib import Path

import ray

import mtmd

rows = [{"path": str(Path(__file__).absolute().with_name(name))} for name in ("cat.png", "rocket.jpg")]

with mtmd.local_ray(cpus=2):  # on a cluster: ray.init(ADDRESS)
    dataset = ray.data.from_items(rows).map_batches(
        mtmd.EncodeStage,
        fn_constructor_args=["HuggingFaceTB/SmolVLM-256M-Instruct"],
        fn_constructor_kwargs={"max_tokens": 64, "load_options": {"threads": 1}},
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_size=16,
        num_cpus=1,
    )
    for row in dataset.iter_rows():
        print(Path(row["path"]).name, row["error"] or mtmd.Embedding.load(row["embedding"]))
