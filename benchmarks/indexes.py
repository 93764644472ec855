"""A folder as people have them, indexed by the real SigLIP 2: its copies, its size and its videos."""

import io
import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import mtmd
from benchmarks import albums
from benchmarks.engines import CAT
from benchmarks.harness import PAGES, spread
from benchmarks.search import WIDTH
from tests.tools.browser import chromium
from tests.tools.media import write_video

ROCKET, LANDSCAPE = CAT.with_name("rocket.jpg"), PAGES.with_name("exif-orientation") / "Landscape_1.jpg"


def run(bench, *arguments):
    return bench.run(sys.executable, "-m", "mtmd", *arguments)


def score(names, groups):
    """Return how many items are grouped with a stranger, and the names of the copies that were missed."""
    original = {name: Path(name).name.partition("~")[0] for name in names}
    false = sum(original[name] != original[group[0]] for group in groups for name in group)
    with_original = (group for group in groups if any("~" not in name for name in group))
    return false, {name for name in names if "~" in name}.difference(*with_original)


def copies(bench):
    """False and missed copies in a made set, by `--duplicates` and by `--similar`."""
    folder, index = bench.folder / "album", bench.folder / "album-index"
    if not folder.exists():
        albums.fill(folder, [path for path in (CAT, ROCKET, LANDSCAPE) if path.exists()], seed=2)
    bench.mtmd("embed", folder, "-o", index)
    names = list(mtmd.open_embeddings(index))
    kinds = Counter(Path(name).name.split("-")[0] for name in names if "~" not in name)
    print(f"\n{dict(kinds)}, and {sum('~' in name for name in names)} copies")
    for flag in ("--duplicates", "--similar"):
        result = bench.timed(sys.executable, "-m", "mtmd", "search", index, flag, "--json")
        false, missed = score(names, [[hit["name"] for hit in hits] for hits in json.loads(result["output"])])
        kinds = dict(Counter(name.partition("~")[2] for name in missed))
        print(f"{flag}: {false} false, {len(missed)} missed {kinds}, in {result['seconds']:.0f} s")


def large_album(bench, count=10**5):
    """Small JPEGs on disk, with random vectors stored by the real writer. One in 100 has a resized copy."""
    from mtmd.index.indexer import Details, Indexed
    from mtmd.index.writer import open_writer
    from mtmd.jobs.journal.inputs import FileVersion
    from mtmd.media.previews import sketch

    root = bench.folder / f"album-{count}"
    if not (root / "done").exists():
        shutil.rmtree(root, ignore_errors=True)
        (root / "photos").mkdir(parents=True)
        bench.mtmd("embed", shutil.copy(CAT, root / "photos"), "-o", root / "index")
        [cat], chance = mtmd.open_embeddings(root / "index").values(), np.random.default_rng(0)
        with open_writer(root / "index") as writer:
            for number in range(1, count):
                if number % 100:
                    colours = Image.fromarray(chance.integers(0, 256, (6, 8, 3), np.uint8))
                    picture = colours.resize((160, 120), Image.Resampling.BICUBIC)
                else:
                    picture = picture.resize((120, 90))
                path = root / "photos" / f"{number // 1000:03}" / f"IMG_{number:06}.jpg"
                path.parent.mkdir(exist_ok=True)
                picture.save(file := io.BytesIO(), "JPEG")
                path.write_bytes(file.getvalue())
                embedding = replace(cat, values=functional.normalize(torch.randn(1, WIDTH)))
                details = Details(sketch(Image.open(file)))
                item = writer.identify_input(str(path), FileVersion.from_path(str(path)))
                writer.add_result(item.with_digest(), Indexed(embedding, details))
            writer.commit()
        bench.mtmd("embed", root / "photos", "-o", root / "index")
        (root / "done").touch()
    return root


def large_index(bench):
    """Among 100,000 files: the copies, and a run that finds nothing new."""
    root = large_album(bench)
    commands = {
        "the copies": ("search", root / "index", "--duplicates"),
        "a run that finds nothing new": ("embed", root / "photos", "-o", root / "index"),
    }
    groups = len(mtmd.open_embeddings(root / "index").duplicates())
    print(f"\n{groups} groups are found, of 999.")
    for name, arguments in commands.items():
        runs = [bench.mtmd(*arguments) for _ in range(bench.rounds)]
        print(f"{name}: {spread([run[1] for run in runs])} s, and {runs[0][2] / 1000:.2f} GB")


def film(minutes):
    """Pan over a cat at 5 frames a second, with a cut every 30 s, and a rocket for 3 s from second 200."""
    cat, rocket = (mtmd.read_image(path).resize((720, 480)) for path in (CAT, ROCKET))
    for step in range(minutes * 300):
        scene = rocket if 1000 <= step < 1015 else cat.rotate(40 * (step // 150), fillcolor="gray")
        yield scene.crop((left := step % 150 // 5, 60, left + 640, 420))


def long_video(bench):
    """Time and memory for 6 and 60 minutes of video, and the second at which a short scene is found."""
    for minutes in (6, 60):
        path, index = bench.folder / f"film-{minutes}.mp4", bench.folder / "film-index"
        if not path.exists():
            write_video(path.with_suffix(".m4v"), film(minutes), 5, settings={"preset": "ultrafast"}).rename(
                path
            )
        shutil.rmtree(index, ignore_errors=True)
        _, seconds, peak = bench.mtmd("embed", path, "-o", index)
        [hit] = json.loads(run(bench, "search", index, "a rocket on a launch pad", "--json"))
        shots = len(json.loads((index / "index.jsonl").read_text())["moments"])
        print(
            f"{minutes} min: {shots} shots, {seconds:.0f} s, {peak:.0f} MB; the rocket at {hit['seconds']} s"
        )


def page_search(bench):
    """From Enter in Chromium to the first screen of hits among 100,000, and to their thumbnails."""
    command = [
        sys.executable,
        "-m",
        "mtmd",
        "serve",
        "--index",
        large_album(bench) / "index",
        "--port",
        "0",
        "-q",
    ]
    shown, drawn = [], []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, chromium() as browser:
        try:
            (page := browser.new_page()).goto(server.stderr.readline().split()[-1])
            for sentence in ("a cat", "a red sunset", "green fields", "the sea", "a purple flower"):
                page.locator("#query").fill(sentence)
                start = time.perf_counter()
                page.keyboard.press("Enter")
                page.locator("#search-status", has_text=sentence).wait_for()
                shown.append(time.perf_counter() - start)
                page.locator("#hits img").nth(23).wait_for()
                drawn.append(time.perf_counter() - start)
        finally:
            server.terminate()
    print(
        f"\nThe hits come in {spread(shown)} s, the first time in {shown[0]:.2f}; "
        f"all 24 are drawn in {spread(drawn)}."
    )


SUITES = copies, large_index, long_video, page_search
