"""What a file holds, told from its first bytes and never from its name."""

import re
from typing import IO, Literal, NoReturn

from mtmd.errors import MediaError
from mtmd.files import failed_download
from mtmd.media.failures import unsupported
from mtmd.media.source import from_start

Kind = Literal["pdf", "tiff", "heif", "video", "audio", "other"]

HEAD_BYTES = 1040  # a PDF's header may begin anywhere in the first 1,024
_MAX_XML_PROLOG_BYTES = 2**16  # a licence comment may precede the root element of an SVG
_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_VIDEO_STARTS = (b"\x1a\x45\xdf\xa3", b"FLV\x01", b"OggS", b"\x30\x26\xb2\x75")  # Matroska, FLV, Ogg, ASF
_QUICKTIME_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_TRANSPORT_PACKET = 188
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PICTURE_STARTS = (
    b"\xff\xd8\xff",
    b"\x89PNG",
    b"GIF8",
    b"\0\0\0\x0cjP  ",
    b"\xff\x4f\xff\x51",
    *_TIFF_STARTS,
)
# WAV, AIFF, FLAC, CAF, AMR, M4A, Ogg without Theora, and MP3 or AAC with a tag or without
_SOUND = re.compile(
    rb"(RIFF|RF64).{4}WAVE|riff\x2e\x91|FORM.{4}AIF[FC]|fLaC|caff|#!AMR|.{4}ftypM4[AB] |"
    rb"OggS(?!.*theora).{24}(OpusHead|\x01vorbis|\x7fFLAC|Speex)|ID3[\2-\4]\0|\xff[\xe2\xe3\xf0-\xfd]",
    re.DOTALL,
)
_PDF_HEADER = re.compile(rb"%PDF-[0-9]\.[0-9] *[\r\n%]")
# The makers whose files are not plain TIFF: Canon's three, Olympus, Panasonic, Fujifilm, Minolta, Sigma
_RAW = re.compile(
    rb"II\*\0.{4}CR\x02|.{4}ftypcrx |II.{4}HEAPCCDR|IIR[OS]\x08|MMOR\0|IIU\0|FUJIFILMCCD|\0MRM|FOVb",
    re.DOTALL,
)
_UNSUPPORTED = {
    "JPEG XL": re.compile(rb"\xff\x0a|\0\0\0\x0cJXL "),
    "JPEG XR": re.compile(rb"II\xbc\x01"),
    "SVG": re.compile(rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg[\s>]", re.DOTALL),
    "Photoshop's PSD": re.compile(rb"8BPS\0"),
    "OpenEXR": re.compile(rb"v/1\x01"),
    "Radiance HDR": re.compile(rb"#\?(RADIANCE|RGBE)"),
    "DICOM": re.compile(rb".{128}DICM", re.DOTALL),
    "QOI": re.compile(rb"qoif\0"),
    "DDS": re.compile(rb"DDS \x7c\0"),
}


def sniff(file: IO[bytes], name: str) -> Kind:
    """Return the file's kind. For an unsupported format, raise a MediaError that starts with `name`."""
    try:
        return _detect_kind(file)
    except MediaError as error:
        raise (error.about(name) if name else error) from None


def _detect_kind(file: IO[bytes]) -> Kind:
    head = from_start(file, HEAD_BYTES)
    if cause := failed_download(head):
        raise MediaError(cause)
    if head.startswith((b"%!PS", b"\xc5\xd0\xd3\xc6")):
        raise MediaError("PostScript is a program, so it is not read; convert it to PDF or PNG")
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-"):
        return "pdf"
    if _RAW.match(head):
        refuse_raw()
    if head.startswith(_TIFF_STARTS):
        return "tiff"
    if head[4:8] == b"ftyp":
        brands = {head[at : at + 4] for at in range(8, min(int.from_bytes(head[:4]), len(head)), 4)}
        if brands & {b"avif", b"avis"}:
            return "other"
        if brands & _HEIF_BRANDS:
            return "heif"
    if looks_like_sound(head):
        return "audio"
    if head.startswith(_VIDEO_STARTS) or head[4:8] in _QUICKTIME_BOXES or is_stream_or_avi(head):
        return "video"
    if starts_like_a_picture(head):
        return "other"
    prolog = from_start(file, _MAX_XML_PROLOG_BYTES)
    for variant, signature in _UNSUPPORTED.items():
        if signature.match(prolog):
            raise unsupported(variant)
    if head.startswith(b"\x1f\x8b\x08"):
        raise unsupported("a gzip file, such as SVGZ,", "unpack it, and convert a drawing to PNG")
    is_archive = head.startswith(b"PK") or head[257:262] == b"ustar"  # which may hold a PDF, among others
    return "pdf" if _PDF_HEADER.search(head) and not is_archive else "other"


def refuse_raw() -> NoReturn:
    raise unsupported("a camera's RAW file", "export it as JPEG or TIFF")


def starts_like_a_picture(head: bytes) -> bool:
    return head.startswith(_PICTURE_STARTS) or head[8:12] in (b"WEBP", b"avif", b"avis")


def looks_like_sound(head: bytes) -> bool:
    return bool(_SOUND.match(head))


def is_stream_or_avi(head: bytes) -> bool:
    """An MPEG transport stream's packets each start with "G"; a camcorder's have four bytes before that."""
    starts = head[::_TRANSPORT_PACKET], head[4 :: _TRANSPORT_PACKET + 4]
    is_transport = b"G" * 6 in starts and not head.isascii()
    return is_transport or head.startswith(b"\0\0\1\xba") or head[8:12] == b"AVI "


def looks_like_media(head: bytes) -> bool:
    """Whether it is clearly a picture, a document or a video. Most containers may hold sound alone."""
    if is_stream_or_avi(head):
        return True
    if starts_like_a_picture(head) or head.startswith(b"%PDF-") or head[8:12] in _HEIF_BRANDS:
        return True
    return any(signature.match(head) for signature in (_RAW, *_UNSUPPORTED.values()))
