"""The real SigLIP 2: from camera photos to stored vectors, its tower alone, and searches of large folders."""

import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import mtmd
from benchmarks import openvino_peer
from benchmarks.engines import CAT, peak_gigabytes
from benchmarks.harness import SIGLIP2, spread
from mtmd.kernels.selection import select_float_dtype
from tests.tools.media import camera_photo

DINOV2 = "facebook/dinov2-small"
PHOTOS, BATCH, WIDTH = 48, 8, 768


def photos_in(bench):
    if not (folder := bench.folder / "photos").exists():
        (draft := folder.with_suffix(".draft")).mkdir(exist_ok=True)
        for number in range(PHOTOS):
            picture = mtmd.read_image(CAT.with_name("rocket.jpg") if number % 2 else CAT).rotate(number)
            (draft / f"{number:03}.jpg").write_bytes(camera_photo(picture))
        draft.rename(folder)
    return folder


def their_tower(dtype=torch.float32):
    from transformers import SiglipVisionModel
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return SiglipVisionModel.from_pretrained(SIGLIP2, dtype=dtype), AutoImageProcessor.from_pretrained(
        SIGLIP2
    )


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def photos(bench):
    """Pictures a second from 12 MP JPEGs to stored vectors, against transformers with decoding threads."""
    from mtmd.cli.main import main

    folder, index = photos_in(bench), bench.folder / "photo-index"
    model, processor = their_tower(select_float_dtype("auto", torch.device("cpu")))

    @torch.inference_mode()
    def theirs(draft):
        def pixels(path):
            with Image.open(path) as picture:
                if draft:
                    picture.draft("RGB", (448, 448))
                return processor(images=picture, return_tensors="pt").pixel_values.to(model.dtype)

        with ThreadPoolExecutor(bench.threads) as pool:
            coming = pool.map(pixels, sorted(folder.iterdir()))
            batches = (torch.cat(batch) for batch in zip(*[coming] * BATCH, strict=True))
            vectors = torch.cat([model(batch).pooler_output for batch in batches]).float()
        np.save(bench.folder / f"theirs-{draft}.npy", functional.normalize(vectors))

    def ours(precision, inputs=folder):
        shutil.rmtree(index, ignore_errors=True)
        assert main(["embed", str(inputs), "-o", str(index), "-q", "--precision", precision]) == 0

    def our_seconds(precision):
        """A run over one photo stands for the loading, which transformers has done beforehand."""
        loading = timed(partial(ours, precision, folder / "000.jpg"))
        return (timed(partial(ours, precision)) - loading) * PHOTOS / (PHOTOS - 1)

    contenders = {
        "transformers": partial(timed, partial(theirs, False)),
        "transformers, with Pillow's `draft`": partial(timed, partial(theirs, True)),
        "mtmd, int8": partial(our_seconds, "int8"),
        "mtmd": partial(our_seconds, "auto"),
    }
    ours("auto", CAT)
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(bench.rounds)]
    print("\n| | pictures a second | against transformers | against it with `draft` |\n" + "| --- " * 4 + "|")
    for name in contenders:
        ratios = (spread([times[peer] / times[name] for times in rounds]) for peer in list(contenders)[:2])
        print(f"| {name} | {PHOTOS / median(times[name] for times in rounds):.1f} | {' | '.join(ratios)} |")
    cosines = (
        mtmd.open_embeddings(index).matrix()[1].numpy() * np.load(bench.folder / "theirs-False.npy")
    ).sum(1)
    print(f"\nThe least cosine between mtmd's vectors and transformers' is {cosines.min():.5f}.")


@torch.no_grad()
def search_tower(bench):
    """SigLIP 2's tower alone, on batches of 8, against OpenVINO and transformers."""
    model, processor = their_tower()
    pictures = [mtmd.read_image(CAT).rotate(turn) for turn in range(BATCH)]
    pixels, contenders = processor(images=pictures, return_tensors="pt").pixel_values, {}
    if reason := openvino_peer.obstacle():
        print(f"\nOpenVINO is left out, since {reason}")
    else:
        contenders["OpenVINO, float32"] = partial(
            openvino_peer.compiled(model, pixels, bench.threads), pixels
        )
    contenders["transformers, float32"] = partial(model, pixels)
    for precision in ("auto", "int8"):
        encoder = mtmd.load(SIGLIP2, precision=precision, threads=bench.threads, progress=False)
        patches = list(map(encoder.preprocess, pictures))
        contenders[f"mtmd, {encoder.precision}"] = lambda e=encoder, p=patches: list(e.encode_many(p))
    rounds = [{name: {"seconds": timed(run)} for name, run in contenders.items()} for _ in range(6)][1:]
    bench.table(f"SigLIP 2's tower, {BATCH} pictures", rounds, accuracy=False)


@torch.no_grad()
def dense_features(bench):
    """DINOv2's patch grid at 518 x 518, against transformers and OpenVINO."""
    from transformers import AutoModel

    model, contenders = AutoModel.from_pretrained(DINOV2, dtype=torch.float32), {}
    pixels = (
        torch.from_numpy(np.array(mtmd.read_image(CAT).resize((518, 518)))).permute(2, 0, 1)[None] / 64 - 2
    )
    kinds = {"bfloat16": "bf16"} if select_float_dtype("auto", torch.device("cpu")) == torch.bfloat16 else {}
    kinds["float32"] = "f32"
    if reason := openvino_peer.obstacle():
        print(f"\nOpenVINO is left out, since {reason}")
    for name, kind in {} if reason else kinds.items():
        tower = openvino_peer.compiled(model, pixels, bench.threads, "last_hidden_state", kind)
        contenders[f"OpenVINO, {name}"] = lambda tower=tower: tower(pixels)[0][0, 1:]
    for name in kinds:
        own = model if name == "float32" else AutoModel.from_pretrained(DINOV2, dtype=torch.bfloat16)
        contenders[f"transformers, {name}"] = lambda own=own: own(pixels.to(own.dtype))[0][0, 1:].float()
    for precision in (*kinds.keys() - {"float32"}, "int16", "int8"):
        each = mtmd.load(DINOV2, precision=precision, threads=bench.threads, progress=False)
        contenders[f"mtmd, {each.precision}"] = lambda each=each: each.forward_features(pixels).patches
    exact = contenders["transformers, float32"]()
    for name, run in contenders.items():
        cosines = functional.cosine_similarity(torch.as_tensor(run()).view_as(exact).double(), exact.double())
        print(f"{name}: a patch's cosine to float32: mean {cosines.mean():.6f}, least {cosines.min():.4f}")
    rounds = [{name: {"seconds": timed(run)} for name, run in contenders.items()} for _ in range(10)][1:]
    bench.table("DINOv2 small, one picture of 518 x 518", rounds, accuracy=False)


def random_folder(bench, count):
    """Random vectors under the real model's name, stored by the real writer. One in 1,000 has a twin."""
    from mtmd.index.catalogue import refresh_catalogue
    from mtmd.index.indexer import Details, Indexed
    from mtmd.index.writer import open_writer
    from mtmd.jobs.journal.inputs import FileVersion, JobInput

    if not (folder := bench.folder / f"vectors-{count}").exists():
        shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
        bench.mtmd("embed", CAT, "-o", draft)
        cat = mtmd.open_embeddings(draft)[CAT]
        with open_writer(draft) as writer:
            for start in range(0, count, 1000):
                vectors = functional.normalize(torch.randn(1000, WIDTH))
                vectors[-1] = vectors[0]
                for number, vector in enumerate(vectors.split(1), start):
                    name = f"/photos/{number // 1000:04}/IMG_{number:07}.jpg"
                    writer.add_result(
                        JobInput(
                            name, name, FileVersion(4_000_000, number, number, number, f"{number:032x}"), name
                        ),
                        Indexed(replace(cat, values=vector), Details()),
                    )
            writer.commit()
            refresh_catalogue(draft, is_pooled=True)
        draft.rename(folder)
    return folder


def large_search(bench):
    """A search of a million vectors, and the similar groups among 100,000."""
    million = random_folder(bench, 10**6)
    found = json.loads(bench.module("benchmarks.search", million))
    runs = [bench.mtmd("search", million, "a rocket on a launch pad") for _ in range(bench.rounds)]
    print(f"\nA million vectors ({WIDTH * 4 / 1000:.2f} GB) open and answer in {found['first']:.2f} s.")
    print(f"A further query takes {spread(found['further'])} s, at a peak of {found['gigabytes']:.2f} GB.")
    print(f"The whole command takes {spread([run[1] for run in runs])} s, and {runs[0][2] / 1000:.2f} GB.")
    _, seconds, peak = bench.mtmd("search", random_folder(bench, 10**5), "--similar")
    print(f"The similar groups among 100,000 take {seconds:.0f} s and {peak / 1000:.2f} GB.")


SUITES = photos, search_tower, dense_features, large_search

if __name__ == "__main__":
    began, stored = time.perf_counter(), mtmd.open_embeddings(Path(sys.argv[1]))
    stored.search(torch.randn(WIDTH))
    first = time.perf_counter() - began
    further = [timed(lambda: stored.search(torch.randn(WIDTH))) for _ in range(5)]
    print(json.dumps({"first": first, "further": further, "gigabytes": peak_gigabytes()}))
