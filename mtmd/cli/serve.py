"""`mtmd serve`."""

import argparse
import ipaddress
import os
import re
import socket
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import mtmd
from mtmd.cli import answering, options
from mtmd.cli.running import FLAGS, collect_garbage_again, note
from mtmd.extras import require
from mtmd.files import short_name
from mtmd.server.settings import Settings

if TYPE_CHECKING:
    from mtmd.server.library import SearchService
    from mtmd.tasks.retrieval.embedding_model import EmbeddingModel

SUMMARY = "answer OpenAI-style chat and embedding requests over HTTP, and show a page for people"
_MAX_PIXELS = 64_000_000


def _origin(text: str) -> str:
    """Spell it as a browser does."""
    origin = re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", text.lower().removesuffix("/"))
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#@\s,]+", origin):
        raise argparse.ArgumentTypeError(
            "it takes * or an origin with no path, such as http://localhost:3000"
        )
    return origin


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine alone")
    add("--port", type=int, default=8080, help="default: 8080; 0 takes a free one")
    add("--api-key", metavar="KEY", help="ask every client for it (default: $MTMD_API_KEY)")
    add("--allow-host", action="append", default=[], metavar="HOST[:PORT]", help="fetch pictures from there")
    add(
        "--allow-origin",
        type=_origin,
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let pages from there use this server, as in http://localhost:3000",
    )
    for flag, default, what in (
        ("--max-body-mb", Settings.max_body_bytes // 10**6, "a request's size, with what it has fetched"),
        ("--max-media", Settings.max_media, "pictures, pages and videos that a request may bring anew"),
        ("--max-media-tokens", Settings.max_media_tokens, "the tokens that a picture or video is shrunk to"),
        ("--max-queue", Settings.max_queue, "requests that wait or run"),
    ):
        add(flag, type=options.positive, default=default, metavar="N", help=f"{what} (default: {default})")
    add(
        "--retriever",
        nargs="?",
        const=True,
        metavar="MODEL",
        help="a model for /v1/embeddings, alone or beside -m (default: SigLIP 2)",
    )
    add("--index", type=Path, metavar="FOLDER", help="what mtmd embed wrote, to search from the page")
    answering.add_model_options(parser, parallel=4)
    answering.add_reply_options(parser)
    options.add_tower_options(parser)
    options.add_media_options(parser, max_pixels=_MAX_PIXELS, pages=False)
    answering.add_sound_options(parser, for_files=False)


def command(args: argparse.Namespace) -> int:
    for module in ("fastapi", "uvicorn", "prometheus_client", "python_multipart"):
        require(module, extra="serve", purpose="the server", error=mtmd.Error)
    from mtmd.chat.loading import DEFAULT_MODEL
    from mtmd.server.listening import address_of, bind, server_for
    from mtmd.server.service import Service

    settings = _settings(args)
    options.opener(args)  # lifts Pillow's limit, if the flags ask for that
    with bind(args.host, args.port) as listener:
        is_on_loopback = _is_on_loopback(listener)
        settings = replace(settings, is_on_loopback=is_on_loopback)
        if args.index and settings.api_key is None and (not is_on_loopback or "*" in settings.origins):
            others = "any web site" if is_on_loopback else "other machines"
            raise mtmd.Error(f"{others} could see the files in {args.index}; set --api-key or MTMD_API_KEY")
        is_speech_alone, transcriber = _load_transcriber(args)
        space = _load_retriever(args)
        library = _load_library(args, space) if args.index else None
        if (alone := space or (is_speech_alone and transcriber)) and not (args.model or args.mmproj):
            service = Service(alone.name, None, None, settings, space, transcriber)
        else:
            name = short_name(args.model or args.mmproj or DEFAULT_MODEL)
            service = Service(name, *_load(args), settings, space, transcriber)
        if settings.api_key is None and not is_on_loopback:
            note("warning: other machines can reach this server, and it asks for no key; see --api-key")
        collect_garbage_again()
        note(f"serving {' and '.join(service.names)} on {address_of(listener)}")
        server_for(service, library, quiet=args.quiet).run([listener])
    return 0


def _is_on_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _load_library(args: argparse.Namespace, space: "EmbeddingModel | None") -> "SearchService":
    """The index's model is the retriever, if that has its weights, and otherwise where the index says."""
    from mtmd.index.manifest import Manifest
    from mtmd.server.library import SearchService

    loader = replace(options.loader(args), revision=None, lora=None, overrides=None, progress=False)
    if space and space.fingerprint() == Manifest.read(args.index).fingerprint:
        loader = replace(loader, revision=space.loader.revision, lora=space.loader.lora)
        return SearchService(args.index, loader, space.lazy_model.name)
    try:
        return SearchService(args.index, loader)
    except mtmd.CheckpointError as error:
        raise mtmd.Error(error.worded({**FLAGS, "model": "--retriever"})) from error


def _load_transcriber(args: argparse.Namespace) -> tuple[bool, "mtmd.Transcriber | None"]:
    """Say too whether it was given as -m, and so comes with no chat."""
    from mtmd.checkpoint.formats.location import resolve_location
    from mtmd.tasks.transcription.transcriber import is_whisper

    loading = options.load_options(args)
    loading["progress"] = False
    if is_alone := bool(
        args.model and not args.speech_model and is_whisper(resolve_location(args.model, args.revision))
    ):
        args.speech_model, args.model = args.model, None
    else:
        loading |= {"revision": None, "lora": None, "overrides": None}
    if args.speech_model is not None:
        args.speech_model = mtmd.load_transcriber(args.speech_model, **loading)
    return is_alone, args.speech_model


def _load_retriever(args: argparse.Namespace) -> "EmbeddingModel | None":
    """A SigLIP or its kind may be given as -m too. Beside another model, it takes no checkpoint flags."""
    from mtmd.tasks.retrieval.retriever import DEFAULT_RETRIEVER, create_embedding_model, is_embedding_only

    alone = None if args.model and args.mmproj else args.model or args.mmproj
    if alone and not args.retriever and is_embedding_only(alone, args.revision):
        args.retriever, args.model, args.mmproj = alone, None, None
    if args.retriever is None:
        return None
    loader = options.loader(args)
    if args.model or args.mmproj:
        loader = replace(loader, revision=None, lora=None, overrides=None)
    return create_embedding_model(
        loader, loader.open_model(DEFAULT_RETRIEVER if args.retriever is True else args.retriever)
    )


def _load(args: argparse.Namespace) -> tuple["mtmd.Chat | None", "mtmd.Encoder | None"]:
    if args.mmproj and not args.model:
        loading = options.load_options(args)
        loading["device"] = "cpu" if args.no_mmproj_offload else args.device
        return None, mtmd.load(args.mmproj, **loading)
    chat = mtmd.load_chat(**vars(answering.chat_loader(args, parallel=args.parallel)))
    return chat, chat.encoder


def _settings(args: argparse.Namespace) -> Settings:
    key = os.environ.get("MTMD_API_KEY") if args.api_key is None else args.api_key
    if key is not None and (not key or key != key.strip()):
        args.usage_error("the API key is empty, or has space around it")
    return Settings(
        api_key=key,
        hosts=tuple(args.allow_host),
        origins=tuple(args.allow_origin),
        max_body_bytes=args.max_body_mb * 10**6,
        max_media=args.max_media,
        max_media_tokens=args.max_media_tokens,
        max_queue=args.max_queue,
        budget=options.budget(args),
        video_fps=args.video_fps,
        reply=answering.sampling_options(args),
    )
