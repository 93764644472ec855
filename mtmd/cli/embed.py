"""`mtmd embed`."""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import mtmd
from mtmd.cli import many, options
from mtmd.cli.running import collect_garbage_again, note
from mtmd.files import exists

if TYPE_CHECKING:
    from mtmd.index.index import Index
    from mtmd.index.indexer import Indexer
    from mtmd.index.manifest import Manifest
    from mtmd.jobs.runner import Job

SUMMARY = "write the embeddings of one input to a file, or of many to a folder or a table"
_TABLES, _FILES = (".npy", ".parquet"), (".npy", ".parquet", ".safetensors")
_OTHER_FILES = ".npz", ".pt", ".pth", ".bin", ".pkl", ".json", ".csv", ".h5"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="a file, a URL, a folder, an index, or - for stdin: a list, or for one file as OUT its input",
    )
    add("-m", "--model", help=f"{options.TOWER_HELP} (default: SigLIP 2, for mtmd search)")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="OUT",
        help="a folder, x.npy, x.parquet or x.safetensors",
    )
    add(
        "--text",
        action="append",
        metavar="SENTENCE",
        help="print a query's vector as a JSON list; -m may be an index",
    )
    add("--dtype", choices=["float32", "float16", "bfloat16"], default="float32", help="default: float32")
    add(
        "--pool",
        choices=["mean", "model"],
        help="one row an input: its tokens' mean, or a retriever's vector",
    )
    add("--prune", action="store_true", help="forget deleted files, and free the room of replaced values")
    many.add_ray_options(parser)
    options.add_tower_options(parser)
    options.add_media_options(parser)


def command(args: argparse.Namespace) -> int:
    if args.text:
        return _print_sentences(args)
    if not args.inputs or not args.output:
        args.usage_error(f"the following arguments are required: {'-o/--output' if args.inputs else 'INPUT'}")
    many.check_ray_options(args)
    ending = args.output.suffix.lower()
    if ending in _OTHER_FILES:
        args.usage_error("OUT is a .npy file, a .parquet file, a .safetensors file or a folder")
    if ending not in _FILES:
        if ending[1:2].isalpha() and not exists(args.output):
            note(f"warning: {args.output} will be a folder; the only single files are {', '.join(_FILES)}")
        return _to_folder(args)
    if args.prune:
        args.usage_error("--prune needs a folder as OUT")
    if ending in _TABLES and args.dtype == "bfloat16":
        args.usage_error("NumPy has no bfloat16, and nor has Parquet; write to .safetensors or a folder")
    is_many = len(args.inputs) > 1 or args.ray or many.has_folder(args.inputs)
    if is_many and ending not in _TABLES:
        args.usage_error("several inputs and --ray need a folder, a .npy file or a .parquet file as OUT")
    if not args.output.absolute().parent.is_dir():
        raise mtmd.Error(f"{args.output}: cannot write: no such folder")
    return _to_table(args) if is_many or ending == ".parquet" else _to_file(args)


def _print_sentences(args: argparse.Namespace) -> int:
    if args.inputs or args.output:
        args.usage_error(
            "--text prints a vector, so it takes no INPUT or -o; for an index's model, use -m INDEX"
        )
    if args.dtype != "float32" or args.pool == "mean":
        args.usage_error("--text prints a retriever's own vector, so it takes no --dtype or --pool")
    if not all(text.strip() for text in args.text):
        args.usage_error("the sentence is empty")
    from mtmd.index.index import Index
    from mtmd.index.manifest import is_folder_of_embeddings
    from mtmd.index.searching import Searcher
    from mtmd.tasks.retrieval.retriever import DEFAULT_RETRIEVER, create_embedding_model

    (loader := options.loader(args)).prepare_kernels()
    if args.model and is_folder_of_embeddings(args.model):
        vectors = Searcher(Index(Path(args.model)), loader).text_vectors(args.text)
    else:
        model = create_embedding_model(loader, loader.open_model(args.model or DEFAULT_RETRIEVER))
        vectors = model.encode_text(args.text).vectors
    print(*map(json.dumps, vectors.tolist()), sep="\n")
    return 0


def _embedder(args: argparse.Namespace, like: "Manifest | None" = None) -> "Indexer":
    """Return the flags' choice. Where they are silent, it is that of a folder that the vectors will join."""
    from mtmd.index.indexer import Indexer
    from mtmd.tasks.retrieval.retriever import DEFAULT_RETRIEVER

    model, loader = DEFAULT_RETRIEVER if args.model is None else args.model, options.loader(args)
    if like and args.model is None:
        model = like.location
        loader = replace(loader, revision=args.revision or like.revision, lora=args.lora or like.lora)
    return Indexer(
        model=model,
        loader=loader,
        budget=options.budget(args),
        dtype=args.dtype,
        pool=args.pool or (like.settings["pool"] if like else None),
        inherit_srgb=args.to_srgb is None,
    )


def _checked(args: argparse.Namespace, embedder: "Indexer") -> "Indexer":
    from mtmd.tasks.retrieval.last_token import is_for_embedding

    if not args.ray:  # or the device may be on the workers alone
        embedder.loader.prepare_kernels()
    if is_for_embedding(embedder.lazy_model) and embedder.pool != "model":
        note("warning: these are the tower's tokens; for this model's own vectors, add --pool model")
    collect_garbage_again()
    return embedder


def _to_file(args: argparse.Namespace) -> int:
    from mtmd.cli import typed
    from mtmd.embedding.storage import EMBEDDING
    from mtmd.errors import or_raise
    from mtmd.index.tables import MATRIX, write_values
    from mtmd.output import check_output

    opener, [name] = options.opener(args, args.inputs), args.inputs
    is_npy, is_file = args.output.suffix.lower() == ".npy", exists(name) and Path(name).is_file()
    if opener.contents.get(typed.STDIN, b"\0")[:256].decode("latin-1").replace("\n", "").isprintable():
        note("warning: stdin holds text; a list of names needs a folder or a .parquet file as OUT")
    embedder = _embedder(args)
    if is_npy and is_file and len(opener.expand(name)) > 1 and embedder.pooling:
        return _to_table(args)
    check_output(args.output, MATRIX if is_npy else EMBEDDING)
    opener.check(media := opener.one(name))
    results, started = _checked(args, embedder).embeddings([media]), time.perf_counter()
    embedding, seconds = or_raise(next(results)), time.perf_counter() - started
    if is_npy:
        write_values(args.output, embedding.values, args.dtype)
    else:
        embedding.save(args.output, dtype=args.dtype)
    typed.warn_of_unread_stdin()
    if not args.quiet:
        what = "one vector" if embedding.pool == "model" else f"{embedding.layout.tokens} tokens"
        note(f"{args.output}: {what} of width {embedding.values.shape[1]}, encoded in {seconds:.2f} s")
    return 0


def _job(args: argparse.Namespace) -> tuple["list[Index]", "Job", "Indexer"]:
    """Return the inputs that are folders of embeddings, and for the others a job with its work."""
    from mtmd.index.index import Index
    from mtmd.index.manifest import is_folder_of_embeddings

    found = {given: Index(Path(given)) for given in args.inputs if is_folder_of_embeddings(given)}
    indexes, others = list(found.values()), [given for given in args.inputs if given not in found]
    embedder = _embedder(args, indexes[0].manifest if indexes else None)
    may_hear = (args.model or indexes) and many.has_folder(others)
    kinds = many.kinds_for(embedder.loader.build_preprocessor(embedder.lazy_model)) if may_hear else many.SEEN
    job = many.new_job(args, others, kinds)
    chosen = args.model, args.pool, args.lora, args.override, args.image_min_tokens, args.image_max_tokens
    if indexes and not job.inputs and not job.failed_count and any(chosen):
        args.usage_error(
            "a folder of embeddings is written as it is, so it takes no -m or --pool, nor a tower's flags"
        )
    return indexes, job, embedder


def _to_folder(args: argparse.Namespace) -> int:
    from mtmd.index.merging import merge
    from mtmd.jobs.embed_task import update_index

    (indexes, job, embedder), merged = _job(args), []
    if indexes:
        if args.prune and not job.inputs:
            args.usage_error("--prune needs the files as inputs; merge first")
        if args.dtype not in ("float32", stored := indexes[0].manifest.settings["dtype"]):
            args.usage_error(f"merged values stay in {stored}, so leave out --dtype")
        added, repeated = merge(indexes, args.output)
        merged = [f"{added} merged", *[f"{repeated} in more than one"] * bool(repeated)]
    if not job.inputs:
        return many.end(args, job, *merged) if indexes else 1
    embedder = _checked(args, embedder)
    if indexes:
        embedder = replace(embedder, dtype=stored, opened=embedder.lazy_model)
    pruned = update_index(job, embedder, args.output, should_prune=args.prune)
    many.warn_of_unreached(pruned.out_of_reach)
    counts = [f"{job.upgraded_count} upgraded"] * bool(job.upgraded_count)
    counts += [f"{pruned.forgotten} forgotten", f"{pruned.freed_bytes / 1e6:.1f} MB freed"] * args.prune
    return many.end(args, job, *merged, *counts)


def _to_table(args: argparse.Namespace) -> int:
    from mtmd.jobs.embed_task import export_table

    indexes, job, embedder = _job(args)
    if not job.inputs and not indexes:
        return 1
    if job.inputs and not _checked(args, embedder).pooling:
        args.usage_error("several inputs need a folder as OUT, or one vector each: see --pool")
    job.unchanged_count = sum(len(index.names) for index in indexes)
    count = export_table(job, embedder if job.inputs else None, indexes, args.output, args.dtype)
    return many.end(args, job, f"{count} vectors")
