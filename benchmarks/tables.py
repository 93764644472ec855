"""Results on their way to the next tool, for 10,000 items and for 100,000."""

import json
import os
import shutil

import mtmd
from benchmarks.answers import command
from benchmarks.harness import spread
from benchmarks.indexes import large_album
from mtmd.index.catalogue import refresh_catalogue

COUNTS = 10**4, 10**5


def report(what, runs):
    assert not any(run[0] for run in runs)
    print(
        f"{what}: {spread([run[1] for run in runs])} s, and {max(run[2] for run in runs):.0f} MB", flush=True
    )


def answer_table(bench):
    """`mtmd ask` writes a table of receipts that are all answered. One real answer stands for each file's."""
    (_, _, *flags), output = command(bench, 1, "--image-max-tokens", 64, "-n", 128)
    bench.mtmd("ask", bench.folder / "receipts-1", *flags)
    answer = json.loads(output.read_text())
    for count in COUNTS:
        photos = large_album(bench, count) / "photos"
        with output.open("w") as lines:
            for path in sorted(photos.rglob("*.*")):
                stamp = {"size": path.stat().st_size, "mtime_ns": path.stat().st_mtime_ns}
                names = {"name": str(path), "file": str(path), "path": os.path.relpath(path, bench.folder)}
                print(json.dumps(answer | names | stamp), file=lines)
        for table in (bench.folder / f"answers-{count}.{ending}" for ending in ("csv", "parquet")):
            shutil.copy(output, table.with_name(f".{table.name}.jsonl"))
            report(table.name, [bench.mtmd("ask", photos, *flags, "-o", table) for _ in range(bench.rounds)])


def merge(bench):
    """Two indexes of SigLIP 2's width become one."""
    for count in COUNTS:
        first, second, both = (
            large_album(bench, count) / "index",
            bench.folder / "twin",
            bench.folder / "both",
        )
        shutil.rmtree(second, ignore_errors=True)
        shutil.copytree(first, second)
        text = (first / "index.jsonl").read_text().replace(str(first), str(second))
        (second / "index.jsonl").write_text(text.replace("/photos/", "/others/"))
        refresh_catalogue(second, is_pooled=True)
        runs = []
        for _ in range(bench.rounds):
            shutil.rmtree(both, ignore_errors=True)
            runs.append(bench.mtmd("embed", first, second, "-o", both))
        assert len(mtmd.open_embeddings(both)) == 2 * count
        report(f"two of {count}", runs)


SUITES = answer_table, merge
