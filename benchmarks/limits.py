"""Large inputs and unruly clients, at a usual size and at ten times that, with tiny models.

Each case runs in a process of its own, which is killed if it passes the caps.
"""

import json
import multiprocessing
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.engines import CAT, peak_gigabytes
from benchmarks.harness import ROOT
from tests.tools.media import flickering_gif, numbered_frame, pdf_bytes, write_video
from tests.tools.serving import connect, image_part, metric, png, question, raw_request, serving, wait_until

MOST_GIGABYTES, MOST_SECONDS = 3, 240
CHAT, EMBED = "/v1/chat/completions", "/v1/image_embeddings"
FOLDER = Path(sys.argv[1]) if __name__ == "__main__" else None


@contextmanager
def measured():
    """Yield a dict that gets the seconds, and the megabytes by which the peak passed the start."""
    Path("/proc/self/clear_refs").write_text("5")
    found, start, before = {}, time.perf_counter(), peak_gigabytes()
    yield found
    found |= {"s": time.perf_counter() - start, "MB": 1000 * (peak_gigabytes() - before)}


def tiny_chat(**options):
    import mtmd

    chat = mtmd.load_chat(FOLDER / "tiny-qwen", progress=False, **options)
    chat.generate("Hi", CAT, max_new_tokens=2)
    return chat


def tiny_encoder():
    import mtmd

    encoder = mtmd.load(FOLDER / "tiny.gguf", progress=False)
    encoder.encode(CAT)
    return encoder


def clip(minutes):
    if not (path := FOLDER / f"{minutes}-minutes-numbered.mp4").exists():
        frames = (numbered_frame(number, (640, 352)) for number in range(minutes * 120))
        write_video(path, frames, fps=2, settings={"preset": "ultrafast"})
    return path


def photos(count):
    """a chat with {} photos of 12 MP at 16 tokens"""
    if not (path := FOLDER / "12-megapixels.jpg").exists():
        Image.open(CAT).convert("RGB").resize((4000, 3000)).save(path)
    chat, media = tiny_chat(), [path.read_bytes() + bytes([number + 1]) for number in range(count)]
    turns = []
    for _ in range(2):
        with measured() as turn:
            chat.generate("Hi", media, image_max_tokens=16, max_new_tokens=1)
        turns.append(turn)
    return f"{turns[0]['MB']:.0f} MB and {turns[0]['s']:.1f} s; the next turn {turns[1]['s']:.2f} s"


def long_pdf(pages):
    """`mtmd-cli` refuses a PDF of {} pages"""
    (path := FOLDER / "long.pdf").write_bytes(pdf_bytes(*[""] * pages))
    import mtmd.cli.ask

    with measured() as run:
        assert mtmd.cli.ask.main([str(path), "Hi", "-m", str(FOLDER / "tiny-qwen")]) == 1
    return f"{run['s']:.1f} s with its imports, at a peak of {1000 * peak_gigabytes():.0f} MB"


def page_cost(path):
    import mtmd

    encoder = tiny_encoder()
    with measured() as run:
        count = sum(1 for _ in encoder.encode_many(mtmd.pages(path), max_tokens=4))
    return f"{1000 * run['s'] / count:.1f} ms a page"


def pdf_pages(count):
    """encoding a PDF of {} pages"""
    (path := FOLDER / "pages.pdf").write_bytes(pdf_bytes(*["0 0 50 50 re f"] * count))
    return page_cost(path)


def tiff_pages(count):
    """encoding a TIFF of {} pages"""
    import numpy as np
    import tifffile

    pages = np.zeros((count, 64, 64), np.uint8)
    tifffile.imwrite(path := FOLDER / "pages.tif", pages, compression="zlib", photometric="minisblack")
    return page_cost(path)


def stored_video(minutes):
    """storing a video of {} minutes"""
    import shutil

    from mtmd.cli.main import main

    video, output = clip(minutes), FOLDER / "stored-video"
    flags = ["-m", str(FOLDER / "tiny.gguf"), "-o", str(output), "-q", "--video-fps", "2"]
    main(["embed", str(clip(1)), *flags, "--image-max-tokens", "2000"])
    shutil.rmtree(output)
    with measured() as run:
        main(["embed", str(video), *flags])
    size = sum(path.stat().st_size for path in output.glob("*.safetensors")) / 1e6
    shutil.rmtree(output)
    return f"{run['MB']:.0f} MB for a result of {size:.0f}: {run['MB'] / size:.2f} times"


def flicker(frames):
    """refusing a GIF of {} one-pixel frames on 7000 x 7000"""
    part = {"type": "video_url", "video_url": image_part(flickering_gif(frames, 7000))["image_url"]}
    with serving(tiny_chat()) as server, measured() as run:
        assert server.post(CHAT, json=question(part)).status_code == 400
    return f"{run['s']:.2f} s"


def behind_a_clip(minutes):
    """a two-token chat behind a clip of {} minutes"""
    request = raw_request(EMBED, clip(minutes).read_bytes())
    with serving(tiny_chat(), max_media_tokens=10**5) as server:
        with connect(server, request):
            wait_until(lambda: metric(server, "mtmd_batch_items_count"))
            with measured() as chat:
                server.post(CHAT, json=question("Hi", max_tokens=2)).raise_for_status()
        with measured() as stop:
            wait_until(lambda: not metric(server, "mtmd_requests_queued"))
            server.service._compute.submit(int).result()
    return f"{chat['s']:.2f} s; the clip stops {stop['s']:.2f} s after its client leaves"


def unread_answers(count):
    """{} clients that never read 15 MB, and as many stalled uploads"""
    picture = png(Image.new("RGB", (2560, 2560)))
    with serving(encoder=tiny_encoder()) as server, ExitStack() as stack:
        server.post(EMBED, content=picture)
        with measured() as run:
            for _ in range(count):
                stack.enter_context(connect(server, raw_request(EMBED, b"half", length=9)))
                stack.enter_context(connect(server, raw_request(EMBED, picture), receive_bytes=4096)).recv(1)
        status = server.post(EMBED, content=CAT.read_bytes()).status_code
    return f"{run['MB']:.0f} MB; another client gets {status}"


def ctrl_c(count):
    """Ctrl-C with {} endless replies"""
    import httpx2

    program = (
        "import signal, sys, mtmd.cli.main; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(mtmd.cli.main.main())"
    )
    flags = "--port", "0", "-q", "-m", FOLDER / "tiny-qwen", "-c", "100000"
    with subprocess.Popen([sys.executable, "-c", program, "serve", *flags], stderr=subprocess.PIPE) as child:
        client = httpx2.Client(
            base_url=child.stderr.readline().split()[-1].decode(), trust_env=False, timeout=60
        )
        with client, ThreadPoolExecutor(count) as pool:
            replies = [
                pool.submit(client.post, CHAT, json=question("Hi", max_tokens=99_000)) for _ in range(count)
            ]
            wait_until(lambda: metric(client, "mtmd_requests_queued") == count)
            with measured() as run:
                child.send_signal(signal.SIGINT)
                child.wait()
    statuses = ", ".join({str(reply.result().status_code) for reply in replies})
    return f"out in {run['s']:.1f} s; all get {statuses}"


def forks(count):
    """{} forks during `encode_many` of PDF pages"""
    import mtmd

    (path := FOLDER / "forked.pdf").write_bytes(pdf_bytes(*["0 0 50 50 re f"] * 4 * count))
    pages, ended = mtmd.pages(path), 0
    for number, _ in enumerate(tiny_encoder().encode_many(pages, max_tokens=512)):
        if number % 4 == 0:
            child = multiprocessing.get_context("fork").Process(target=mtmd.read_image, args=(pages[0],))
            child.start()
            child.join(10)
            child.kill()
            ended += child.exitcode == 0
    return f"{count - ended} hang"


def two_streams(tokens):
    """two streams of {} tokens, read in turns"""
    chat, seconds = tiny_chat(), []
    for read in (lambda a, b: (list(a), list(b)), lambda a, b: list(zip(a, b, strict=True))):
        streams = [chat.stream(f"{len(seconds)}{text}" * 99, max_new_tokens=tokens) for text in "ab"]
        start = time.process_time()
        read(*streams)
        seconds.append(time.process_time() - start)
    return f"{seconds[1] / seconds[0]:.2f} times the CPU of one after the other"


CASES = {
    photos: 13,
    long_pdf: 50,
    pdf_pages: 500,
    tiff_pages: 200,
    stored_video: 1,
    flicker: 500,
    behind_a_clip: 1,
    unread_answers: 8,
    ctrl_c: 3,
    forks: 5,
    two_streams: 100,
}


def capped(*command):
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        process, deadline = psutil.Process(child.pid), time.monotonic() + MOST_SECONDS
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                if process.memory_info().rss > MOST_GIGABYTES * 1e9 or time.monotonic() > deadline:
                    for each in (*process.children(recursive=True), process):
                        each.kill()
                    return "**over the cap**"
            time.sleep(0.1)
        out, err = child.communicate()
    return json.loads(out) if child.returncode == 0 else f"**failed**: {err.strip().splitlines()[-1]}"


def limits(bench):
    """Many photos and pages, long clips and unruly clients, under a cap of 3 GB and 240 s each."""
    bench.tiny_model()
    if not (bench.folder / "tiny-qwen").exists():
        from tests.tools.tiny_models import qwen25vl

        qwen25vl(bench.folder / "tiny-qwen")
    print("\n| case | usual | ten times that |\n" + "| --- " * 3 + "|")
    for case, size in CASES.items():
        command = sys.executable, "-m", "benchmarks.limits", bench.folder, case.__name__
        label = case.__doc__.format(f"{size:,} or {10 * size:,}")
        print(f"| {label} | {' | '.join(capped(*command, str(n)) for n in (size, 10 * size))} |", flush=True)


SUITES = (limits,)

if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[2]](int(sys.argv[3]))))
