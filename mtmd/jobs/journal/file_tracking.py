"""Tracking of touched, renamed, moved, copied and deleted inputs. Stored results follow the content."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from mtmd.files import exists
from mtmd.jobs.journal.inputs import FileVersion, JobInput
from mtmd.jobs.journal.state import Entry, JobStore


def follow_content(store: JobStore[Any, Any], inputs: Iterable[JobInput]) -> set[str]:
    """Link each input to the entries stored for its content, and return the files that gained results."""
    changed = {item.file: item for item in inputs if not store.is_status_current(item)}
    if not changed or not (records := store.get_records()):
        return set()
    names_by_file = defaultdict[str, list[str]](list)
    for name, record in records.items():
        names_by_file[record.file].append(name)
    files_by_content, files_by_hint = defaultdict[object, list[str]](list), dict[object, str]()
    for file in names_by_file:
        version = store.versions[file]
        files_by_content[version.digest or _get_size_and_mtime(version)].append(file)
        files_by_hint |= dict.fromkeys(_get_hints(file, version), file)
    input_counts = Counter(_get_size_and_mtime(item.version) for item in changed.values())

    def get_final_pages(files: Iterable[str]) -> dict[str, str]:
        pairs = ((file, name) for file in files for name in names_by_file[file])
        return {name.removeprefix(f): name for f, name in pairs if store.is_final(records[name].summary)}

    # Cached, so that the work stays linear in the number of files with one content.
    get_content_pages = cache(lambda content: get_final_pages(files_by_content.get(content, ())))
    links, moved, replaced = list[tuple[str, JobInput]](), set[str](), list[str]()
    new_owners = defaultdict[object, dict[float, JobInput]](dict)  # by content, and then by inode
    for file, item in changed.items():
        contents: list[object] = [item.version.digest]
        # A line of an earlier release has no digest, so only an unambiguous rename is followed.
        candidates = files_by_content.get(key := _get_size_and_mtime(item.version), [])
        if len(candidates) == input_counts[key] == 1 and is_missing(store.get_path(candidates[0]) or "."):
            contents.insert(0, key)
        pages = {page: name for content in contents for page, name in get_content_pages(content).items()}
        pages |= get_final_pages(filter(None, map(files_by_hint.get, _get_hints(file, item.version))))
        if is_unchanged := file in names_by_file and store.versions[file].has_same_content(item.version):
            pages |= {name.removeprefix(file): name for name in names_by_file[file]}
        else:
            replaced += [file] * (file in names_by_file)
            moved.update([file] if pages else [])
        if not is_unchanged or store.versions[file].inode != item.version.inode:  # it may have moved back
            for content in contents:
                new_owners[content][float(item.version.inode)] = item
        links += ((name, item) for name in pages.values())

    renamed = {
        file
        for content, items_by_inode in new_owners.items()
        for file in files_by_content.get(content, ())
        if file not in changed and _was_renamed(store, file, items_by_inode)
    }
    digests = {item.version.digest for item in changed.values()} - {None}
    store.preserve_results([file for file in replaced if store.versions[file].digest not in digests])
    linked_records = {name: records[name] for name, _ in links}
    entries: dict[str, Entry] = dict(zip(linked_records, store.read_entries(linked_records), strict=True))
    store.store_relinked([store.relink_entry(entries[name], item) for name, item in links], renamed)
    return moved


def _get_size_and_mtime(version: FileVersion) -> tuple[int, float]:
    return version.size, float(version.mtime_ns)


def _get_hints(file: str, version: FileVersion) -> list[object]:
    """Return the keys that match a moved file to one of several with its content. The strongest is last."""
    hints = os.path.basename(file), float(version.inode)  # noqa: PTH119
    return [(version.digest, hint) for hint in hints] if version.digest else []


def _was_renamed(store: JobStore[Any, Any], file: str, items_by_inode: Mapping[float, JobInput]) -> bool:
    """Distinguish a file that was renamed from one whose disk is not mounted."""
    if (path := store.get_path(file)) is None or not is_missing(path):
        return False
    ancestor = next(filter(os.path.exists, Path(path).parents))
    if ancestor == Path(path).parent and not _is_empty(ancestor):  # a mount point would be empty
        return True
    item = items_by_inode.get(inode := float(store.versions[file].inode))
    return bool(inode and item and ancestor.stat().st_dev == Path(item.source).stat().st_dev)


def _is_empty(directory: Path) -> bool:
    try:
        with os.scandir(directory) as entries:
            return not any(entries)
    except OSError:
        return True


def is_missing(path: str) -> bool:
    """Return whether `path` does not exist. A broken symbolic link counts as existing."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def count_missing_parts(path: str) -> int:
    return 0 if exists(path) else 1 + len(list(takewhile(lambda p: not exists(p), Path(path).parents)))


def classify_missing(paths: Mapping[str, str], inputs: Collection[str]) -> tuple[set[str], set[str]]:
    """Return the keys of `paths` whose files were deleted, and those whose disk may not be mounted.

    A file counts as deleted if its directory still contains others of `paths`. Inside a directory in
    `inputs`, so do the files of a whole missing subdirectory.
    """
    missing = {file: Path(path) for file, path in paths.items() if is_missing(path)}
    present = {Path(path).parent for file, path in paths.items() if file not in missing}
    occupied = {directory for parent in present for directory in (parent, *parent.parents)}
    roots = [Path(os.path.realpath(argument)) for argument in inputs]
    absent_roots = {root for root in roots if not root.exists()}
    directories = {root for root in roots if root.is_dir()}

    def was_deleted(path: Path) -> bool:
        ancestor = next(filter(os.path.lexists, path.parents))
        is_in_scope = ancestor == path.parent or not directories.isdisjoint([ancestor, *ancestor.parents])
        return ancestor in occupied and is_in_scope and absent_roots.isdisjoint([path, *path.parents])

    deleted = {file for file, path in missing.items() if was_deleted(path)}
    return deleted, missing.keys() - deleted
