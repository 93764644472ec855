"""The towers alone, against their peers."""

import json

from benchmarks import openvino_peer
from benchmarks.harness import SMOLVLM, spread

LARGE = 1024  # above it there is one round


def mimovl_file(bench, kind="bf16", *flags):
    path = bench.folder / f"mimovl-{kind}{''.join(flags)}.gguf"
    if not path.exists():
        draft = path.with_suffix(".draft")
        bench.module("tests.tools.make_mimovl", "--size", "full", "--type", kind, *flags, "--gguf", draft)
        draft.rename(path)
    return path


def random_model(bench, name):
    if not (folder := bench.folder / name).exists():
        bench.module("benchmarks.random_models", name, draft := folder.with_suffix(".draft"))
        draft.rename(folder)
    return folder


def mimovl(bench):
    """MiMoVL at its published size, against llama.cpp and the floor."""
    model = mimovl_file(bench)
    for side in bench.sides:
        engines = ["llama.cpp", "mtmd", "mtmd int8"]
        rounds = []
        for _ in range(bench.rounds if side <= LARGE else 1):
            results = {engine: bench.measure(engine, model, side) for engine in engines}
            floors = json.loads(bench.module("benchmarks.floor", side, bench.threads))
            rounds.append(results | {f"floor, {name}": {"seconds": value} for name, value in floors.items()})
        if side <= LARGE:
            bench.measure("mtmd float32", model, side)
        bench.table(f"MiMoVL, {side} x {side}", rounds, accuracy=side <= LARGE)


def fallback(bench):
    """MiMoVL on PyTorch's kernels, which run where the C was not built, against a direct port."""
    model = mimovl_file(bench)
    engines = "dense PyTorch", "mtmd, PyTorch kernels", "mtmd int8, PyTorch kernels"
    for side in (side for side in bench.sides if side <= LARGE):
        rounds = [{name: bench.measure(name, model, side) for name in engines} for _ in range(bench.rounds)]
        bench.measure("mtmd float32", model, side)
        bench.table(f"MiMoVL on PyTorch's kernels, {side} x {side}", rounds, accuracy=True)


def file_types(bench):
    """Which file type is llama.cpp's fastest."""
    files = {kind: mimovl_file(bench, kind) for kind in ("bf16", "f16", "q8_0")}
    rounds = [{kind: bench.measure("llama.cpp", file, 512) for kind, file in files.items()}]
    bench.table("llama.cpp by file type, 512 x 512", rounds, accuracy=False)


def outliers(bench):
    """An F16 file whose activations overflow float16."""
    model = mimovl_file(bench, "f16", "--outliers")
    rounds = [{engine: bench.measure(engine, model, 512) for engine in ("mtmd float32", "mtmd", "mtmd int8")}]
    bench.table("MiMoVL with outliers, 512 x 512", rounds, accuracy=True)


def largest(bench):
    """Memory at MiMo-V2.6's largest picture."""
    bench.table(
        "MiMoVL, 2880 x 2880", [{"mtmd": bench.measure("mtmd", mimovl_file(bench), 2880)}], accuracy=False
    )


def small_pictures(bench):
    """What packing saves."""
    costs = json.loads(
        bench.module("benchmarks.small_pictures", mimovl_file(bench), bench.threads, bench.rounds)
    )
    ratio = spread([small / large for small, large in costs])
    print(f"\nA patch of 64 pictures of 128 x 128 costs {ratio} of a patch of one of 512 x 512.")


def smolvlm(bench):
    """SmolVLM's tower on the cat, against OpenVINO and transformers."""
    models, folder = {}, bench.folder / "openvino"
    if reason := openvino_peer.obstacle():
        print(f"\nOpenVINO is left out, since {reason}")
    else:
        models = {f"OpenVINO {kind}": folder / f"{kind}.xml" for kind in ("float32", "int8")}
        if not all(file.exists() for file in models.values()):
            bench.module("benchmarks.openvino_peer", folder)
    models |= dict.fromkeys(("transformers", "mtmd", "mtmd int8"), SMOLVLM)
    rounds = [
        {name: bench.measure(name, model, 0) for name, model in models.items()} for _ in range(bench.rounds)
    ]
    bench.measure("mtmd float32", SMOLVLM, 0)
    bench.table("SmolVLM's tower, 13 tiles", rounds, accuracy=True)


def against_both(bench, name, *sides):
    """Measure a tower against transformers, and llama.cpp on its fastest file type."""
    folder = random_model(bench, name)
    files = {kind: bench.folder / f"{name}-{kind}.gguf" for kind in ("bf16", "f16", "q8_0")}
    for kind, file in files.items():
        if not file.exists():
            bench.module("mtmd", "convert", folder, "-o", file, "--type", kind)
    by_type = {kind: bench.measure("llama.cpp", file, sides[0]) for kind, file in files.items()}
    bench.table(f"{name} on llama.cpp by file type, side {sides[0]}", [by_type], accuracy=False)
    fastest = files[min(by_type, key=lambda kind: by_type[kind]["seconds"])]
    models = {"transformers": folder, "llama.cpp": fastest} | dict.fromkeys(("mtmd", "mtmd int8"), folder)
    for side in sides:
        rounds = [
            {engine: bench.measure(engine, model, side) for engine, model in models.items()}
            for _ in range(bench.rounds)
        ]
        bench.measure("mtmd float32", folder, side)
        bench.table(f"{name}, {side} x {side}", rounds, accuracy=True)
        peers = [
            min(results[peer]["seconds"] for peer in ("transformers", "llama.cpp")) for results in rounds
        ]
        for engine in ("mtmd", "mtmd int8"):
            ratios = [peer / results[engine]["seconds"] for peer, results in zip(peers, rounds, strict=True)]
            print(f"{engine} against the faster peer: {spread(ratios)}")


def qwen(bench):
    """Qwen2.5-VL-7B's and Qwen3-VL-8B's towers."""
    against_both(bench, "qwen25vl", 504, 1008)
    against_both(bench, "qwen3vl", 512, 1024)


def paddleocr(bench):
    """PaddleOCR-VL's tower, on the largest square that it takes."""
    against_both(bench, "paddleocr", 980)


def gemma3(bench):
    """Gemma 3's tower."""
    against_both(bench, "gemma3", 896)


def gemma4(bench):
    """Both of Gemma 4's towers, at their usual size of picture."""
    against_both(bench, "gemma4-e4b", 768)
    against_both(bench, "gemma4-31b", 768)


SUITES = (
    mimovl,
    fallback,
    file_types,
    outliers,
    largest,
    small_pictures,
    smolvlm,
    qwen,
    paddleocr,
    gemma3,
    gemma4,
)
