"""List and download model repositories of the Hugging Face Hub, through huggingface_hub and its cache.

No message repeats the text of a client error or of a server's response, since either may contain the token.
"""

import logging
import posixpath
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from resources import EngineError

HUB_SCHEME = "hf://"
DEFAULT_REVISION = "main"
REQUEST_TIMEOUT_SECONDS = 10
MAX_SOCKET_TIMEOUT_SECONDS = 2_000_000
DOWNLOAD_THREAD_COUNT = 8
COMMIT_PATTERN = re.compile(r"[0-9a-f]{40}")
NAME_EXPRESSION = r"\w(?:[\w.-]*\w)?"
REVISION_EXPRESSION = r"refs/(?:pr|convert)/[\w.-]+|[^/@\s]+"
ADDRESS_PATTERN = re.compile(
    rf"{HUB_SCHEME}({NAME_EXPRESSION}/{NAME_EXPRESSION})(?:@({REVISION_EXPRESSION}))?(?:/(.*))?", re.ASCII
)
TOKEN_REMEDY = "run `hf auth login`, or set HF_TOKEN"


class HubUnreachableError(EngineError):
    """The Hub gave no answer about a repository, so a cached copy may be used."""


class HubAddress(NamedTuple):
    """A directory or file in a model repository. `path` is "" for the root."""

    repository: str
    revision: str = DEFAULT_REVISION
    path: str = ""

    def __str__(self) -> str:
        revision = (
            self.revision if re.fullmatch(REVISION_EXPRESSION, self.revision) else self.revision.replace("/", "%2F")
        )
        suffix = "" if revision == DEFAULT_REVISION else f"@{revision}"
        return f"{HUB_SCHEME}{self.repository}{suffix}/{self.path}".rstrip("/")


class HubFile(NamedTuple):
    """The size in bytes and the Git blob id of a file. Neither changes with a commit that leaves the file alone."""

    size: int
    blob_id: str


@dataclass(frozen=True)
class HubSnapshot:
    """The files at an address, in one commit.

    Attributes:
        address: What was listed.
        commit: The commit of its revision.
        directory: The directory of `files` in the repository.
        files: By path relative to `directory`.
    """

    address: HubAddress
    commit: str
    directory: str
    files: dict[str, HubFile]

    @property
    def local_directory(self) -> Path:
        """The location of `directory` in huggingface_hub's cache, where only downloaded files exist."""
        return _get_cache_directory(self.address.repository) / "snapshots" / self.commit / self.directory

    def find_missing_files(self, files: Iterable[str]) -> list[str]:
        """Return those of `files` that are not in `local_directory`."""
        local_directory = self.local_directory
        return [file for file in files if not (local_directory / file).exists()]

    def count_download_bytes(self, files: list[str]) -> int:
        """Return the total size of those of `files` whose content is not cached from any commit."""
        results = self._request_files(files, dry_run=True)
        return sum(self.files[file].size for file, result in zip(files, results, strict=True) if result.will_download)

    def fetch_tensor_keys(self, file: str) -> list[str] | None:
        """Return the keys in a safetensors file, by requesting only its header, or None if that is invalid."""
        from huggingface_hub import HfApi, errors

        path = posixpath.join(self.directory, file)
        with suppress(errors.SafetensorsParsingError), _translate_hub_errors(self.address):
            header = HfApi().parse_safetensors_file_metadata(self.address.repository, path, revision=self.commit)
            return list(header.tensors)
        return None

    def download_files(self, files: list[str]) -> Iterator[int]:
        """Download `files` to `local_directory`, and yield the size of each."""
        for file, _ in zip(files, self._request_files(files, dry_run=False), strict=True):
            yield self.files[file].size

    def cache_revision(self) -> None:
        """Record the commit of the revision for offline use. Call this once the files are downloaded."""
        from huggingface_hub import HfApi

        if _read_cached_commit(self.address) != self.commit:
            with suppress(EngineError), _translate_hub_errors(self.address):
                HfApi().resolve_revision(self.address.repository, revision=self.address.revision)

    def _request_files(self, files: list[str], *, dry_run: bool) -> Iterator[Any]:
        from huggingface_hub import hf_hub_download

        request_file = partial(hf_hub_download, self.address.repository, revision=self.commit, dry_run=dry_run)
        with _translate_hub_errors(self.address), ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as executor:
            yield from executor.map(request_file, [posixpath.join(self.directory, file) for file in files])


class HubClient:
    """Resolves each revision once, so that one run reads one commit of it."""

    def __init__(self) -> None:
        self._commits: dict[tuple[str, str], str] = {}  # by repository and revision
        self._snapshots: dict[tuple[HubAddress, str], HubSnapshot] = {}

    def open_snapshot(self, address: HubAddress, commit: str | None = None) -> HubSnapshot:
        """List `address` at `commit`, or else at the current commit of its revision. No file is downloaded.

        If the Hub is unreachable, the revision's last downloaded commit is used, with a warning.

        Raises:
            EngineError: If the repository, revision or path is missing or inaccessible.
        """
        if commit is None:
            key = (address.repository, address.revision)
            if key not in self._commits:
                self._commits[key] = _resolve_commit(address)
            commit = self._commits[key]
        if (address, commit) not in self._snapshots:
            self._snapshots[address, commit] = _list_snapshot(address, commit)
        return self._snapshots[address, commit]


def is_hub_address(location: str) -> bool:
    """Return whether `location` has the Hub's scheme."""
    return location.startswith(HUB_SCHEME)


def parse_hub_address(location: str) -> HubAddress:
    """Parse `hf://ORG/REPO[@REVISION][/PATH]`. Raise ValueError, with a message for the user, if it is invalid."""
    match = ADDRESS_PATTERN.fullmatch(location)
    revision = unquote(match[2] or DEFAULT_REVISION) if match else ""
    if not match or ".." in f"{revision}/{match[3]}".split("/"):
        displayed_location = re.sub(r"//[^/]*@", "//***@", location)
        raise ValueError(f"{displayed_location} is not a Hub address. Expected {HUB_SCHEME}ORG/REPO[@REVISION][/PATH].")
    if match[1].startswith(("datasets/", "spaces/", "buckets/")):
        raise ValueError(f"{location} is not in a model repository. Download it with `hf download`, and pass the path.")
    return HubAddress(match[1], revision, "/".join(part for part in (match[3] or "").split("/") if part not in "."))


def _get_cache_directory(repository: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    cache_directory = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache_directory / repo_folder_name(repo_id=repository, repo_type="model")


def _read_cached_commit(address: HubAddress) -> str | None:
    from huggingface_hub import HfApi, errors

    try:
        return HfApi().resolve_revision(address.repository, revision=address.revision, local_files_only=True).resolved
    except errors.RevisionResolutionError:
        return None


def _resolve_commit(address: HubAddress) -> str:
    from huggingface_hub import HfApi

    if COMMIT_PATTERN.fullmatch(address.revision):
        return address.revision
    try:
        with _translate_hub_errors(address):
            # Unlike `resolve_revision`, this has a timeout, and leaves the cached revision at a downloaded commit.
            model = HfApi().model_info(address.repository, revision=address.revision, timeout=REQUEST_TIMEOUT_SECONDS)
            return str(model.sha)
    except HubUnreachableError:
        commit = _read_cached_commit(address)
        if commit is None:
            raise
    logging.getLogger("lora_atlas").warning(
        f"The Hub is unreachable, so {address} is read from the cache, at commit {commit[:12]}."
    )
    return commit


def _list_snapshot(address: HubAddress, commit: str) -> HubSnapshot:
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    with _translate_hub_errors(address):
        try:
            entries = get_cached_repo_tree(address.repository, revision=commit)
        except errors.CachedRepoTreeNotFoundError:
            snapshot_download(address.repository, revision=commit, ignore_patterns="*")  # caches the listing alone
            entries = get_cached_repo_tree(address.repository, revision=commit)
    files = {entry.path: HubFile(entry.size, entry.blob_id) for entry in entries}
    if address.path in files:
        directory, file_name = posixpath.split(address.path)
        return HubSnapshot(address, commit, directory, {file_name: files[address.path]})
    prefix = posixpath.join(address.path, "")
    selected_files = {path.removeprefix(prefix): file for path, file in files.items() if path.startswith(prefix)}
    if address.path and not selected_files:
        top_names = sorted({path.partition("/")[0] for path in files if not path.startswith(".")})
        raise EngineError(
            f"{address}: the repository has no path {address.path!r} at revision {address.revision!r}. "
            f"Its top level has: {', '.join(top_names[:10])}{', ...' if top_names[10:] else ''}. Correct the path."
        )
    return HubSnapshot(address, commit, address.path, selected_files)


@contextmanager
def _translate_hub_errors(address: HubAddress) -> Iterator[None]:
    """Raise the client's errors as EngineError, and silence its log, which quotes errors, and its progress bars."""
    import httpx2
    from huggingface_hub import constants, errors
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    client_logger = logging.getLogger("huggingface_hub")
    log_level = client_logger.level
    had_progress_bars = not are_progress_bars_disabled()
    client_logger.setLevel(logging.CRITICAL)
    if had_progress_bars:
        disable_progress_bars()
    # Some environments set a huge timeout to mean none, and opening a connection then raises OverflowError.
    etag_timeout = constants.HF_HUB_ETAG_TIMEOUT
    constants.HF_HUB_ETAG_TIMEOUT = min(etag_timeout, MAX_SOCKET_TIMEOUT_SECONDS)
    try:
        yield
    except (httpx2.HTTPError, errors.CachedRepoTreeNotFoundError, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:  # from the cache's file system
            raise
        raise _convert_error(address, error) from None
    finally:
        constants.HF_HUB_ETAG_TIMEOUT = etag_timeout
        client_logger.setLevel(log_level)
        if had_progress_bars:
            enable_progress_bars()


def _convert_error(address: HubAddress, error: BaseException) -> EngineError:
    import httpx2
    from huggingface_hub import errors

    while isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return EngineError(f"{address} is gated. Request access on its page of the Hub, then {TOKEN_REMEDY}.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return EngineError(
            f"{address}: the Hub has no model repository {address.repository}, or it is private. "
            f"Correct the name; for a private repository, {TOKEN_REMEDY}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return EngineError(
            f"{address}: the repository has no revision {address.revision!r}. Expected a branch, a tag or a commit. "
            "Write a slash in a branch's name as %2F."
        )
    if status in (401, 403):
        return EngineError(f"{address}: the Hub refused access (HTTP {status}). To change the token, {TOKEN_REMEDY}.")
    if status and status < 500 and status != 429:
        return EngineError(f"{address}: the Hub answered HTTP {status}. Check the repository's page, and HF_ENDPOINT.")
    if isinstance(error, httpx2.LocalProtocolError | UnicodeEncodeError):
        return EngineError(f"{address}: the Hub token has an invalid character. To change it, {TOKEN_REMEDY}.")
    cause = f"HTTP {status}" if status else type(error).__name__
    return HubUnreachableError(
        f"{address} is not completely cached, and the Hub is unreachable ({cause}). "
        "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, and run again."
    )
