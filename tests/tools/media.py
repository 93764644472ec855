"""Small pictures, videos and PDF files, made on the spot."""

import io
import struct
import zlib
from fractions import Fraction

import numpy as np
from PIL import Image


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def write_video(
    path, frames, fps=10, *, times=None, codec="libx264", prepare=None, options=None, settings=None
):
    """`times` gives each frame's millisecond, for a variable frame rate. `prepare` adjusts the stream."""
    import av

    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, rate=fps, options=settings or {"crf": "12", "g": "25"})
        if times:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        for index, image in enumerate(frames):
            if index == 0:
                encoder = stream.codec_context
                encoder.width, encoder.height, encoder.pix_fmt = *image.size, "yuv420p"
                if prepare:
                    prepare(stream)
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = (
                (times[index], Fraction(1, 1000)) if times else (index, 1 / Fraction(fps))
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_sound(path, samples, rate=16000, codec=None, *, frames=(), delay=0, options=None, bit_rate=None):
    """`samples` may have a row a channel. In a video of `frames`, they start `delay` seconds late."""
    import av

    channels = np.atleast_2d(samples).astype(np.float32)
    with av.open(str(path), "w", options=options or {}) as container:
        layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
        video = frames and container.add_stream(
            "libx264", rate=2, width=frames[0].width, height=frames[0].height
        )
        stream = container.add_stream(codec or container.default_audio_codec, rate=rate, layout=layout)
        if bit_rate:
            stream.codec_context.bit_rate = bit_rate
        for number, picture in enumerate(frames):
            (frame := av.VideoFrame.from_image(picture)).pts = number
            container.mux(video.encode(frame))
        container.mux(video.encode() if frames else [])
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), format="fltp", layout=layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, delay * rate, Fraction(1, rate)
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def write_ogg_with_a_hole(path, samples):
    """Two of its pages, of about a second each, are left out."""
    first, *pages = write_sound(path, samples, codec="flac").read_bytes().split(b"OggS")
    path.write_bytes(b"OggS".join([first, *pages[:4], *pages[6:]]))
    return path


def flickering_gif(frames, side):
    """A small file that is slow to decode: frames of one pixel on a large canvas."""
    head = b"GIF89a" + struct.pack("<HHBBB", side, side, 0x80, 0, 0) + bytes([0, 0, 0, 255, 255, 255])
    frame = (
        b"\x21\xf9\x04\x04\x0a\0\0\0" + b"\x2c" + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\x02\x02\x44\x01\0"
    )
    return head + frame * frames + b";"


def numbered_frame(number, size=(128, 64)):
    """A frame that shows its number as 16 black or white bars, which survive compression."""
    bits = np.array([[255 * (number >> bit & 1) for bit in range(16)]], np.uint8)
    return Image.fromarray(bits).resize(size, Image.Resampling.NEAREST).convert("RGB")


def number_of(frame):
    bits = np.asarray(frame.convert("L").resize((16, 1), Image.Resampling.BOX))[0] > 127
    return sum(int(on) << bit for bit, on in enumerate(bits))


def pdf_bytes(*contents, box="0 0 200 100", page_extra=""):
    """A PDF with a page for each content stream. /F1 is Helvetica."""
    font = "/Resources<</Font<</F1<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(contents)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(contents)}>>"]
    for content in contents:
        objects.append(
            f"<</Type/Page/Parent 2 0 R/MediaBox[{box}]{font}{page_extra}/Contents {len(objects) + 2} 0 R>>"
        )
        objects.append(f"<</Length {len(content)}>>stream\n{content}\nendstream")
    text, offsets = "%PDF-1.4\n", []
    for number, body in enumerate(objects, 1):
        offsets.append(len(text))
        text += f"{number} 0 obj\n{body}\nendobj\n"
    table = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    size = len(objects) + 1
    trailer = f"trailer<</Size {size}/Root 1 0 R>>\nstartxref\n{len(text)}\n%%EOF\n"
    return f"{text}xref\n0 {size}\n0000000000 65535 f \n{table}{trailer}".encode()


def camera_photo(picture):
    """Return a JPEG of 12 megapixels, with a sensor's grain."""
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3000, 4000, 3), np.uint8))
    Image.blend(picture.resize((4000, 3000)), grain, 0.05).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
