"""The engine that runs tasks in Modal containers, with the source's Volume mounted read-only."""

import asyncio
import atexit
import logging
import posixpath
import sys
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import modal
from grpclib.exceptions import ProtocolError, StreamTerminatedError
from modal import exception
from modal.output import OutputManager
from modal.types import FileEntry, FileEntryType

from resources import EngineError
from resources.engines import modal_worker
from resources.engines.async_iteration import iterate_in_thread
from resources.engines.base import MODAL_SCHEME, TASKS_PER_WORKER, Engine, FileSignature, Listing, TaskResources
from resources.engines.options import ModalOptions

MOUNT_ROOT = "/volumes"
RETRY_REMEDY = "Run again. In a home, completed Gram shards are cached."
LISTING_RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 16)  # in total, less than the 60 s timeout of a sensor tick
MAX_LISTED_LINKS = 5
LINK_RESOLUTION_OPTIONS = {"cpu": 0.125, "memory_gb": 0.5, "gpu": None}

# Streaming calls have none of the client's retries, and raise the transport's errors unwrapped.
TRANSPORT_ERRORS = (StreamTerminatedError, ProtocolError, ConnectionError, TimeoutError)
TRANSIENT_ERRORS = (
    *TRANSPORT_ERRORS,
    exception.ConnectionError,
    exception.InternalError,
    exception.ResourceExhaustedError,
    exception.ServiceError,
)
CLIENT_ERRORS = (*TRANSPORT_ERRORS, exception.Error)

logger = logging.getLogger("lora_atlas")


class ModalEngine(Engine):
    """Runs an ephemeral Modal app that mounts every Volume that `list_files` has listed."""

    name = "modal"

    def __init__(self, options: ModalOptions) -> None:
        super().__init__()
        self.options = options
        self.max_worker_count = options.max_containers
        self._volumes: dict[str, modal.Volume] = {}
        self._listed_file_versions: set[tuple[str, FileSignature]] = set()
        self._remote_functions: dict[bool, Any] = {}  # by `TaskResources.needs_gpu`
        self._app_dependencies: set[object] = set()

    def list_files(self, location: str, suffixes: tuple[str, ...]) -> Listing:
        """List `modal://VOLUME/PATH`. A container starts only if there are symbolic links to resolve."""
        if not location.startswith(MODAL_SCHEME):
            raise EngineError(
                f"Modal cannot read the local path {location}. Upload it with `modal volume put`, and name it as "
                f"{MODAL_SCHEME}VOLUME/PATH; or use --engine local."
            )
        volume_name, _, path = location.removeprefix(MODAL_SCHEME).partition("/")
        path = path.strip("/")
        entries = {entry.path.lstrip("/"): entry for entry in self._list_entries(location, volume_name, path)}
        files: dict[str, FileSignature] = {
            file_path: (entry.size, entry.mtime)
            for file_path, entry in entries.items()
            if entry.type not in (FileEntryType.DIRECTORY, FileEntryType.SYMLINK)
        }
        link_paths = [
            link_path
            for link_path, entry in entries.items()
            if entry.type == FileEntryType.SYMLINK and _may_link_to_adapter(link_path.removeprefix(path))
        ]
        if link_paths:
            files = self._resolve_links(volume_name, path, link_paths, suffixes) | files
        directory = posixpath.dirname(path) if path in files else path
        signatures: dict[str, FileSignature] = {}
        for file_path, (size, mtime, *link_target) in files.items():
            if file_path.lower().endswith(suffixes):
                relative_path = posixpath.relpath(f"/{file_path}", f"/{directory}")
                signatures[relative_path] = (size, mtime, f"{volume_name}/{directory}", *link_target)
        self._listed_file_versions.update(signatures.items())
        return Listing(f"{MOUNT_ROOT}/{volume_name}/{directory}".rstrip("/"), signatures)

    def get_worker_file_states(
        self, signatures: Mapping[str, Mapping[str, FileSignature]]
    ) -> dict[str, tuple[int, int]]:
        """Return the states for workers to check, since Modal limits the rate of listings."""
        return {
            posixpath.normpath(f"{MOUNT_ROOT}/{directory}/{relative_path}"): (int(size), int(mtime))
            for location_signatures in signatures.values()
            for relative_path, (size, mtime, directory, *_) in location_signatures.items()
        }

    def _list_entries(self, location: str, volume_name: str, path: str) -> list[FileEntry]:
        with _translate_modal_errors():
            volume = self._volumes.get(volume_name) or modal.Volume.from_name(volume_name)
            try:
                entries = _list_with_retries(volume, path)
            except exception.NotFoundError:
                raise EngineError(
                    f"{location} was not found on Modal. Check the Volume with `modal volume list`, and the path "
                    f"with `modal volume ls {volume_name}`. MODAL_ENVIRONMENT selects the environment."
                ) from None
            except exception.ConflictError as error:
                raise EngineError(
                    f"Modal cannot list {location}: {error}\n"
                    "If it has too many files, pass a directory that contains only the adapters."
                ) from None
        self._volumes[volume_name] = volume
        return entries

    def _resolve_links(
        self, volume_name: str, path: str, link_paths: Sequence[str], suffixes: tuple[str, ...]
    ) -> dict[str, FileSignature]:
        """Return the size, mtime and real path of each file under `path`, by its path in the Volume.

        Modal lists a link without its target, so a container follows it. Only a new one sees the current Volume.
        """
        mount_path = f"{MOUNT_ROOT}/{volume_name}"
        resolve = partial(modal_worker.resolve_links, suffixes, [f"{mount_path}/{link}" for link in link_paths])
        with closing(ModalEngine(ModalOptions.model_validate(LINK_RESOLUTION_OPTIONS))) as engine:
            engine._volumes = {volume_name: self._volumes[volume_name]}
            [(files, dangling_links)] = engine.map(resolve, [f"{mount_path}/{path}".rstrip("/")])
        if dangling_links:
            listed_links = ", ".join(link.removeprefix(f"{mount_path}/") for link in dangling_links[:MAX_LISTED_LINKS])
            raise EngineError(
                f"The Volume {volume_name} does not contain the target of {len(dangling_links)} of its symbolic links: "
                f"{listed_links}. Make each link relative and inside the Volume, replace it with a copy, or remove it."
            )
        return {
            posixpath.relpath(file_path, mount_path): (file.size, file.mtime, file.real_path)
            for file_path, file in files.items()
        }

    def _run_tasks[R](self, tasks: Sequence[Callable[[], R]], resources: TaskResources) -> Generator[R]:
        failures = []
        output_count = 0
        try:
            with _translate_modal_errors():
                remote_function = self._get_remote_function(resources.needs_gpu)
                outputs = _map_with_limit(remote_function, tasks, resources.limit_pending_count(len(tasks)))
                try:
                    with closing(iterate_in_thread(outputs)) as results:
                        for result in results:
                            output_count += 1
                            # Failures are raised last, so that the caller can cache every shard that was billed.
                            if isinstance(result, BaseException):
                                failures.append(result)
                            else:
                                yield result
                except CLIENT_ERRORS:
                    if output_count < len(tasks):  # otherwise only the acknowledgement of the outputs failed
                        raise
        except BaseException:
            # Modal keeps running, and billing, the inputs of an abandoned map until the app stops.
            self._stop_workers()
            raise
        if failures:
            raise EngineError(self._format_failures(failures, len(tasks)))

    def _stop_workers(self) -> None:
        self._remote_functions = {}
        try:
            super()._stop_workers()
        except (*CLIENT_ERRORS, OSError) as error:
            # Raising would mask the result, or the exception that stopped the work.
            logger.warning("Stopping the Modal app failed with %s. Check `modal app list`.", type(error).__name__)

    def _get_remote_function(self, needs_gpu: bool) -> Any:
        """Return a function of the running app, which is restarted if it lacks a Volume, a requirement or a file.

        A container sees a Volume as it was when the container started, so it must start after its files were listed.
        """
        dependencies: set[object] = {*self._volumes, *self.requirements, *self._listed_file_versions}
        if not self._remote_functions or dependencies != self._app_dependencies:
            self._stop_workers()
            self._remote_functions = self._start_app()
            self._app_dependencies = dependencies
        return self._remote_functions[needs_gpu]

    def _start_app(self) -> dict[bool, Any]:
        image = (
            modal.Image.debian_slim(python_version=f"{sys.version_info.major}.{sys.version_info.minor}")
            .pip_install(*map(_pin_requirement, sorted(self.requirements)))
            .add_local_python_source(*sorted({"resources", *self.source_packages}))
        )
        app = modal.App("lora-atlas")
        cpu_function = gpu_function = self._register_function(app, image, modal_worker.run_task, gpu=None)
        if self.options.gpu:
            gpu_function = self._register_function(app, image, modal_worker.run_gpu_task, gpu=self.options.gpu)
        with _show_image_build_output():
            self._exit_stack.enter_context(app.run())
        # Once the interpreter finalizes, the threads that cancel a map and stop the app no longer run.
        atexit.register(self.close)
        self._exit_stack.callback(atexit.unregister, self.close)
        return {False: cpu_function, True: gpu_function}

    def _register_function(
        self, app: modal.App, image: modal.Image, function: Callable[..., object], *, gpu: str | None
    ) -> Any:
        register = app.function(
            image=image,
            volumes={
                f"{MOUNT_ROOT}/{volume_name}": volume.with_mount_options(read_only=True)
                for volume_name, volume in self._volumes.items()
            },
            # A container sees all cores of its host, and is billed for those that it uses.
            env={"OMP_NUM_THREADS": str(max(1, int(self.options.cpu)))},
            cpu=self.options.cpu,
            memory=int(self.options.memory_gb * 1024),
            gpu=gpu,
            timeout=self.options.timeout,
            retries=self.options.retries,
            max_containers=self.options.max_containers,
        )
        return register(modal.concurrent(max_inputs=TASKS_PER_WORKER)(function))

    def _format_failures(self, failures: Sequence[BaseException], task_count: int) -> str:
        prefix = f"{len(failures)} of {task_count} shards failed on Modal"
        failure = failures[0]
        if isinstance(failure, exception.FunctionTimeoutError):
            return (
                f"{prefix}: the timeout of {self.options.timeout} s expired. "
                "Raise `modal.timeout` or `modal.cpu` in the settings."
            )
        if isinstance(failure, MemoryError) or "out of memory" in str(failure).lower() or "OOM" in str(failure):
            remedy = "Raise `modal.memory_gb`, or lower `memory_gb`, in the settings."
        elif isinstance(failure, (*TRANSIENT_ERRORS, OSError, exception.InternalFailure, exception.RemoteError)):
            remedy = RETRY_REMEDY
        else:
            remedy = "The logs of the app lora-atlas, on modal.com, show the traceback."
        return f"{prefix}: {type(failure).__name__}: {failure}\n{remedy}"


def _list_with_retries(volume: modal.Volume, path: str) -> list[FileEntry]:
    for delay in LISTING_RETRY_DELAYS_SECONDS:
        try:
            return volume.listdir(f"/{path}", recursive=True)
        except TRANSIENT_ERRORS as error:
            logger.info("Listing the Modal Volume failed with %s. Retrying in %s s.", type(error).__name__, delay)
            time.sleep(delay)
    return volume.listdir(f"/{path}", recursive=True)


def _may_link_to_adapter(relative_path: str) -> bool:
    """Return False for hidden paths, and for logs, which experiment trackers link to files outside the Volume."""
    return "/." not in f"/{relative_path}" and not relative_path.endswith(".log")


async def _map_with_limit(remote_function: Any, tasks: Sequence[object], max_pending_count: int) -> AsyncIterator[Any]:
    """Yield each task's result or exception. Modal fetches results ahead, so the inputs are limited instead."""
    pending_slots = asyncio.Semaphore(max_pending_count)

    async def iterate_inputs() -> AsyncIterator[object]:
        for task in tasks:
            await pending_slots.acquire()
            yield task

    async for output in remote_function.map.aio(iterate_inputs(), order_outputs=False, return_exceptions=True):
        yield output
        pending_slots.release()


@contextmanager
def _show_image_build_output() -> Iterator[None]:
    """Print the logs of an image build to stderr, without Modal's spinners, which would garble the progress bar."""
    with redirect_stdout(sys.stderr), modal.enable_output():
        OutputManager.get().set_quiet_mode(True)
        yield


def _pin_requirement(distribution: str) -> str:
    try:
        installed_version = version(distribution)
    except PackageNotFoundError:
        return distribution  # torch may be installed on the workers only
    public_version = installed_version.partition("+")[0]  # PyPI has no local versions such as +cpu
    return f"{distribution}=={public_version}"


@contextmanager
def _translate_modal_errors() -> Iterator[None]:
    try:
        yield
    except exception.AuthError:
        # The server's message is omitted, since it may contain the token.
        raise EngineError(
            "The Modal token is missing or was rejected. "
            "Run `modal token new`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET."
        ) from None
    except CLIENT_ERRORS as error:
        raise EngineError(f"Modal failed with {type(error).__name__}: {error}\n{_get_remedy(error)}") from None


def _get_remedy(error: Exception) -> str:
    message = str(error)
    if "Unsupported Python version" in message:
        return "Set MODAL_IMAGE_BUILDER_VERSION=2025.06, or upgrade the image builder in the workspace's settings."
    if isinstance(error, exception.ImageBuildError):
        return "The build's output is above. Each package that it pins to the local version must be on PyPI for Linux."
    if isinstance(error, exception.InvalidError) and "gpu" in message.lower():
        return 'Set `modal.gpu` in the settings to a GPU type that Modal offers, such as "L4".'
    if isinstance(error, exception.InvalidError):
        return "Correct the source's address, or the table [modal] in the settings."
    if isinstance(error, exception.PermissionDeniedError):
        return "Use a token that has access to this workspace and environment. `modal profile list` shows the tokens."
    if isinstance(error, exception.VersionError | exception.UnimplementedError):
        return "Upgrade the package `modal`."
    if isinstance(error, exception.ResourceExhaustedError):
        return f"Wait if this is a rate limit, or else raise the workspace's limit on modal.com. {RETRY_REMEDY}"
    return RETRY_REMEDY
