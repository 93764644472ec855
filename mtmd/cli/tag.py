"""`mtmd tag`."""

import argparse
from pathlib import Path

from mtmd.cli import search
from mtmd.cli.running import one_line

SUMMARY = "give each item in a folder of embeddings the label that fits it best"


def add_options(parser: argparse.ArgumentParser) -> None:
    search.add_folder_options(parser)
    parser.add_argument("labels", nargs="+", metavar="LABEL", help='two or more, such as "a cat" "a receipt"')
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE.csv", help="write a table in place of lines"
    )


def command(args: argparse.Namespace) -> int:
    labels = list(dict.fromkeys(label.strip() for label in args.labels))
    if "" in labels:
        args.usage_error("a label is empty")
    if len(labels) < 2:
        args.usage_error("give two or more labels to choose from, with a space between them")
    if args.output and args.output.suffix.lower() != ".csv":
        args.usage_error("-o needs a name that ends in .csv")
    from mtmd.index.hits import IndexSearcher
    from mtmd.index.index import Index
    from mtmd.jobs.table_output import TAG_TABLE, write_csv
    from mtmd.output import check_output, lock_output

    if args.output:
        check_output(args.output, TAG_TABLE)
    finder = IndexSearcher(Index(args.folder), args.under)
    tagged = finder.labelled(search.searcher(args, finder.index).text_vectors(labels))
    if args.output:
        rows = ((hit.name, labels[best], round(hit.score, 6), hit.path) for best, hit in tagged)
        with lock_output(args.output, TAG_TABLE) as sheet:
            write_csv(sheet, ("name", "label", "score", "path"), rows)
    else:
        for best, hit in tagged:
            search.print_line(
                one_line(labels[best]), hit.path if args.paths else hit.name, is_path=args.paths
            )
    return 0
