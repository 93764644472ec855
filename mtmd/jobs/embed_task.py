"""The embedding job, which writes an index or a table."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import cast

from mtmd.errors import Error, caught
from mtmd.files import is_url
from mtmd.index.catalogue import refresh_catalogue
from mtmd.index.index import Index
from mtmd.index.indexer import Details, Indexer
from mtmd.index.manifest import STORAGE, Manifest, is_folder_of_embeddings
from mtmd.index.pruning import Pruned, prune
from mtmd.index.selection import Part, remove_folder, selected
from mtmd.index.tables import claim_table, write_table
from mtmd.index.writer import Writer, open_writer
from mtmd.jobs.journal.inputs import JobInput
from mtmd.jobs.runner import Job
from mtmd.jobs.task import PendingItem
from mtmd.media.reader import Picture
from mtmd.media.video import Video
from mtmd.progress import counting_bar

_UPGRADE_BATCH_SIZE = 1024


def update_index(
    job: Job, indexer: Indexer, directory: Path, *, should_prune: bool = False, target: Manifest | None = None
) -> Pruned:
    """Store the embeddings that the index lacks. They must be compatible with the manifest `target`."""
    pruned = Pruned()
    with open_writer(directory) as writer:
        if existing := writer.manifest or target:
            indexer = indexer.continuing(existing)
        if (loader := indexer.loader).precision == "auto":  # only for "auto": the device may be remote
            indexer = replace(indexer, loader=replace(loader, precision=loader.prepare_kernels().precision))
        requested = indexer.manifest(job.opener.fps)
        if target:
            target.refuse_other(requested, ignoring=STORAGE)
        writer.agree(requested)
        writer.relocate_entries()
        pending = job.find_pending(writer)
        unembedded = [pair for pair in pending if not writer.has_result(pair[0])]
        outdated = [pair for pair in pending if writer.has_result(pair[0])]
        if unembedded and should_prune:  # the disk may be too full to store them
            pruned = prune(writer, job.inputs)
        job.run(indexer, unembedded, writer)
        _add_missing_details(job, indexer, outdated, writer)
        if should_prune:
            pruned = prune(writer, job.inputs).after(pruned)
        refresh_catalogue(directory, is_pooled=bool(indexer.pooling))
    return pruned


def _add_missing_details(job: Job, indexer: Indexer, pending: list[PendingItem], writer: Writer) -> None:
    """Add the details that an earlier release did not store. Only a video goes through the model again."""

    def compute_details(pending_item: PendingItem) -> dict[JobInput, Details]:
        item, media = pending_item[0].with_digest(), cast(Picture | Video, pending_item[1])
        details = indexer.details(media)
        return {item: details} if is_url(item.source) or item.version.matches_file(item.source) else {}

    videos = {item: media for item, media in pending if isinstance(media, Video) and indexer.is_for_search}
    non_videos, stored_count = [pair for pair in pending if pair[0] not in videos], job.stored_count
    with counting_bar("upgrading", len(non_videos), job.progress) as bar:
        for batch in batched(non_videos, _UPGRADE_BATCH_SIZE):
            details_by_item = dict[JobInput, Details]()
            for result in caught(compute_details, batch):
                job.skip(str(result)) if isinstance(result, Error) else details_by_item.update(result)
                bar.update()
            writer.add_details(details_by_item)
            job.upgraded_count += len(details_by_item)
    job.run(indexer, list(videos.items()), writer)
    job.upgraded_count += job.stored_count - stored_count
    job.stored_count = stored_count


def export_table(job: Job, indexer: Indexer | None, indexes: Sequence[Index], path: Path, dtype: str) -> int:
    """Write the vectors of `indexes` and those that `indexer` computes to `path`, and return their count.

    New vectors accumulate in a hidden index, so that a killed run can resume.
    """
    partial_index = path.with_name(f".{path.name}.partial")
    with claim_table(path) as files:
        parts = [Part(index) for index in indexes]
        if indexer:
            if not is_folder_of_embeddings(partial_index):
                remove_folder(partial_index)
            target = indexes[0].manifest if indexes else None
            indexer = replace(indexer, for_matrix=path.suffix.lower() == ".npy")
            update_index(job, indexer, partial_index, target=target)
            parts.append(Part(Index(partial_index), job.names))
        if count := len(items := selected(parts)):
            write_table(files, items, dtype, parts[0].source.manifest)
        del parts, items  # they memory-map the index's files
        if indexer:
            remove_folder(partial_index)
    if not count:
        raise Error(f"{path}: there are no vectors to write")
    return count
