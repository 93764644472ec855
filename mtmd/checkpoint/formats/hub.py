"""A repository on the Hugging Face hub, stored in huggingface_hub's cache."""

import hashlib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    httpx,
    validate_repo_id,
)
from tenacity import retry, retry_if_exception, retry_if_exception_type, stop_after_attempt, wait_exponential

from mtmd.checkpoint.formats.partial_shard import (
    FullDownloadRequired,
    RemoteFile,
    Write,
    download_partial_shard,
)
from mtmd.checkpoint.formats.repository import validate_file_name
from mtmd.checkpoint.formats.safetensors_reader import INDEX_FILE, WEIGHTS_FILE
from mtmd.errors import CheckpointError, Error, brief
from mtmd.output import INTERNAL, write_whole

_RETRY_STATUSES = 429, 500, 502, 503, 504
_CONNECTION_ERRORS = httpx.TransportError, errors.OfflineModeIsEnabled
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PICKLE_FILES = {"pytorch_model.bin", "pytorch_model.bin.index.json"}
_CONVERSION_BOT = "SFconvertbot"
_MAX_TIMEOUT_SECONDS = 7 * 24 * 3600


class HubRepository:
    """All files come from one commit. Offline, `files` lists only the cached ones.

    A partial shard is stored once, under the shard's hash. Each commit has a `.link` file that names it.
    """

    files: Collection[str]

    def __init__(self, name: str, revision: str | None) -> None:
        cap_timeouts()
        self._name, self._revision = name, revision or "main"
        self._assets_directory = Path(constants.HF_ASSETS_CACHE, "mtmd", name.replace("/", "--"))
        self._shard_directory = self._assets_directory / "excerpts-v1"
        self._ref = _get_cache_path(name) / "refs" / self._revision
        # Other programs read the hub's own ref, so a conversion's commit is stored separately.
        self._converted_ref = self._assets_directory / "converted" / self._revision
        with _translate_errors():
            validate_repo_id(name)
            commits = (ref.read_text().strip() for ref in (self._converted_ref, self._ref) if ref.is_file())
            self._commit = next(commits, self._revision)
            self.files = self._list_cached_files()
            self._is_cached = any(file.endswith((".gguf", ".safetensors")) for file in self.files)
            try:
                self._refresh_revision()
            except (*_CONNECTION_ERRORS, errors.HfHubHTTPError) as error:
                is_transient = isinstance(error, _CONNECTION_ERRORS) or _find_retryable_error(error)
                if not self.files or not (is_transient or self._commit == self._revision):
                    raise

    @property
    def _link_directory(self) -> Path:
        return self._assets_directory / f"towers-v1-{self._commit}"

    def _list_cached_files(self) -> set[str]:
        directory = _get_cache_path(self._name) / "snapshots" / self._commit
        full_files = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
        partial_files = (
            link.parent.relative_to(self._link_directory) for link in self._link_directory.rglob("*.link")
        )
        return {path.as_posix() for path in (*full_files, *partial_files)}

    def _refresh_revision(self) -> None:
        """Fetch the revision's commit and file list, and store the commit for offline use."""
        (commit, files), ref = self._fetch_revision(self._revision), self._ref
        has_safe_weights = any(file in (WEIGHTS_FILE, INDEX_FILE) or file.endswith(".gguf") for file in files)
        if files & _PICKLE_FILES and not has_safe_weights and (converted := self._find_conversion(commit)):
            (commit, files), ref = self._fetch_revision(converted), self._converted_ref
        if commit != self._commit:
            with suppress(OSError, Error):  # the cache may be read-only
                self._converted_ref.unlink(missing_ok=True)
                _write_cache_file(ref, commit)
        self._commit, self.files = commit, files

    def _fetch_revision(self, revision: str) -> tuple[str, set[str]]:
        revision_info = self._request_api(f"revision/{quote(revision, safe='')}")
        if not _COMMIT.fullmatch(revision_info["sha"]):  # it is used in cache paths
            raise CheckpointError(f"the hub's response has no valid commit: {revision_info['sha']!r:.60}")
        return revision_info["sha"], {sibling["rfilename"] for sibling in revision_info.get("siblings") or []}

    def _find_conversion(self, commit: str) -> str | None:
        """Return the head of the pull request in which the hub's bot added safetensors to `commit`."""
        try:
            response = self._request_api(
                f"discussions?type=pull_request&status=open&author={_CONVERSION_BOT}"
            )
        except errors.HfHubHTTPError as error:
            if _find_retryable_error(error):
                raise
            return None  # a mirror has no discussions
        for request in response["discussions"]:
            if request.get("author", {}).get("name") == _CONVERSION_BOT:
                newest, *earlier = (
                    entry["id"] for entry in self._request_api(f"commits/refs%2Fpr%2F{request['num']}")
                )
                if earlier[:1] == [commit]:
                    return str(newest)
        return None

    def _request_api(self, route: str) -> Any:
        """Call the hub's API directly, since `HfApi` sets no timeout. With cached weights, try once."""
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        response = http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/models/{self._name}/{route}",
            headers=build_hf_headers(),
            timeout=min(timeout, constants.DEFAULT_ETAG_TIMEOUT) if self._is_cached else timeout,
            retry_on_exceptions=() if self._is_cached else httpx.ReadTimeout,
            retry_on_status_codes=() if self._is_cached else _RETRY_STATUSES,
        )
        hf_raise_for_status(response)
        return response.json()

    def fetch(self, file: str) -> Path:
        if validate_file_name(file) not in self.files:
            raise CheckpointError(f"the file {file} is not in the repository, or not cached for offline use")
        with _translate_errors():
            return Path(_download_file(self._name, file, self._commit))

    def fetch_tensors(self, file: str, prefixes: tuple[str, ...]) -> Path:
        digest = hashlib.sha256(repr(prefixes).encode()).hexdigest()[:16]
        link = self._link_directory / validate_file_name(file) / f"{digest}.link"
        if link.is_file() and (path := self._shard_directory / link.read_text()).is_file():
            return path
        cached = hub.try_to_load_from_cache(self._name, file, revision=self._commit)
        if file in self.files and not isinstance(cached, str):
            with _translate_errors(), suppress(FullDownloadRequired):
                path = self._fetch_partial_shard(file, prefixes, digest)
                _write_cache_file(link, path.name)
                return path
        return self.fetch(file)

    def _fetch_partial_shard(self, file: str, prefixes: tuple[str, ...], digest: str) -> Path:
        """Return the path of the partial shard. A new commit with an unchanged shard needs no download."""
        url = hub.hf_hub_url(self._name, file, revision=self._commit)
        metadata = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=True)
        etag = metadata.etag or f"{self._commit}/{file}"
        file_hash = etag if etag.isalnum() else hashlib.sha256(etag.encode()).hexdigest()
        if (_get_cache_path(self._name) / "blobs" / file_hash).exists():
            raise FullDownloadRequired
        if not (path := self._shard_directory / f"{file_hash}-{digest}.excerpt").exists():
            shard = RemoteFile(partial(_copy_range, url))
            download_partial_shard(shard, prefixes, path, f"the tower in {file}")
        return path


def cap_timeouts() -> None:
    """Limit huggingface_hub's timeouts to a week: above 24 days, a connection attempt raises OverflowError.

    `hf_hub_download` prefers these constants to its arguments, so the constants themselves are lowered.
    """
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def _is_server_error(error: BaseException) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code >= 500


@retry(
    retry=retry_if_exception(_is_server_error),
    stop=stop_after_attempt(6),
    wait=wait_exponential(max=8),
    reraise=True,
)
def _download_file(name: str, file: str, commit: str) -> str:
    """Retry on server errors, since huggingface_hub retries only on a rate limit."""
    return hub.hf_hub_download(name, file, revision=commit)


@retry(retry=retry_if_exception_type(ConnectionError), stop=stop_after_attempt(3), reraise=True)
def _copy_range(url: str, start: int, end: int, write: Write) -> int:
    """Write a range's bytes until the connection ends, and return their count. Raise if there are none."""
    copied_size = 0
    try:
        with http_stream_backoff(
            "GET",
            url,
            headers=build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_exceptions=(),  # the caller resumes after a dropped connection
            retry_on_status_codes=_RETRY_STATUSES,
        ) as response:
            hf_raise_for_status(response)
            if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-{end - 1}/"):
                raise FullDownloadRequired
            for data in response.iter_bytes():
                if (copied_size := copied_size + len(data)) > end - start:
                    raise OSError("the server sent more bytes than requested")
                write(data)
    except httpx.TransportError as error:
        if not copied_size:
            raise ConnectionError(brief(error)) from error
    if not copied_size:
        raise ConnectionError("the server sent nothing")
    return copied_size


def _write_cache_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_whole(path, INTERNAL) as temporary_path:
        temporary_path.write_text(text)


def _get_cache_path(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def _find_retryable_error(error: BaseException) -> errors.HfHubHTTPError | None:
    for cause in (error, error.__cause__):
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in _RETRY_STATUSES:
            return cause
    return None


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError as error:
        raise CheckpointError(
            "the repository is gated; accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError("the repository has no such revision") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            "no such file, directory or hub repository; check the name, or run `hf auth login` if private"
        ) from error
    except Exception as error:  # the transport's and the disk's errors share no base class
        raise CheckpointError(_describe_error(error)) from error


def _describe_error(error: Exception) -> str:
    if retryable := _find_retryable_error(error):
        return f"the hub is busy, and keeps returning {retryable.response.status_code}; try again later"
    if isinstance(error, errors.HfHubHTTPError):
        return (
            f"no such file or directory, and the hub returned {error.response.status_code}; "
            "check the name and your access (`hf auth login`)"
        )
    if isinstance(error, (*_CONNECTION_ERRORS, errors.LocalEntryNotFoundError)):
        return "not cached, and the hub cannot be reached; go online to download it, or give a local path"
    return f"the download failed: {brief(error)}; run again to retry"
