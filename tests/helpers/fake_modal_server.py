"""The part of Modal's gRPC service that the real client needs for ModalEngine, served on the loopback interface."""

import asyncio
import os
import re
import shutil
import socket
import sys
import threading
from collections import Counter, defaultdict
from pathlib import Path
from subprocess import PIPE

from grpclib import GRPCError, Status
from grpclib.server import Server
from modal_proto import api_grpc
from modal_proto import api_pb2 as api

TOKEN_SECRET = "as-secret-4711"
CONTAINER_SCRIPT = Path(__file__).with_name("fake_modal_container.py")
MAX_CONTAINER_COUNT = 2
POLL_INTERVAL_SECONDS = 0.02
GPU_TYPES = ("", "L4", "H100")
IMAGE_BUILD_LOG = "Collecting numpy"
RESET_STREAM = "reset the stream"
NO_REPLY = "never reply"
HANDLE_METADATA = {
    "function_name": "run_task",
    "supported_input_formats": [api.DATA_FORMAT_PICKLE],
    "supported_output_formats": [api.DATA_FORMAT_PICKLE],
}


def get_rpc_name(path):
    """Return the RPC's name, which here is the same for both versions of Volume."""
    return path.rpartition("/")[2].replace("VolumeListFiles2", "VolumeListFiles")


def get_entry_type(path):
    if path.is_symlink():
        return api.FileEntry.SYMLINK
    return api.FileEntry.FILE if path.is_file() else api.FileEntry.DIRECTORY


class FakeModalServer:
    """A context manager that serves in a thread. Methods in CamelCase implement the RPC of the same name.

    The server cannot mount anything, so the client must set `resources.engines.modal.MOUNT_ROOT` to
    `mount_directory`. As with a container that stays warm, that is a copy of the Volumes from an app's first input.

    Attributes:
        volumes_directory: Each subdirectory is a Volume.
        rpc_faults: By RPC name, the faults of its next calls: each a GRPCError, RESET_STREAM, NO_REPLY or None.
        rpc_counts: The number of calls of each RPC.
        input_retry_count: The number of times that a failed input was run again.
        image_builder_version: The workspace's default.
        image_build_status: The GenericResult status of each image build.
        before_mount: A function that is called before an app's first container starts.
        after_mount: A function that is called once that container has mounted the Volumes.
        input_gpu_types: The GPU type, or "", of the container of each of `inputs`.
        max_pending_input_count: The largest number of inputs whose outputs the client had not yet fetched.
        environment: The environment variables of a client process that uses this server.
        functions: The definition of each function that the client created.
        inputs: The pickled arguments of each input that was started.
        override_result: A function of an input's pickled arguments. If it returns the fields of a GenericResult, they
            replace the result of running a container.
        should_block: A function of an input's pickled arguments. If it returns True, the input runs until the app
            stops or `unblock_inputs` is set.
        input_blocked: An event that is set when an input blocks.
        unblock_inputs: An event that a test sets to let blocked inputs run.
        app_stopped: An event that is set when the client stops the app or disconnects, and cleared when one starts.
        stop_requests: The name of each RPC that stopped an app: AppClientDisconnect or AppStop.
        cancelled_input_count: The number of inputs that were unfinished when their app stopped.
    """

    def __init__(self, directory):
        self.volumes_directory = directory / "volumes"
        self.mount_directory = directory / "mounts"
        self.rpc_faults = defaultdict(list)
        self.rpc_counts = Counter()
        self.image_builder_version = "2025.06"
        self.image_build_status = "GENERIC_STATUS_SUCCESS"
        self.before_mount = self.after_mount = lambda: None
        self.input_retry_count = 0
        self.input_gpu_types = []
        self.max_pending_input_count = 0
        self.functions = []
        self.inputs = []
        self.override_result = lambda payload: None
        self.should_block = lambda payload: False
        self.input_blocked = threading.Event()
        self.unblock_inputs = threading.Event()
        self.app_stopped = threading.Event()
        self.stop_requests = []
        self.cancelled_input_count = 0
        self._upload_directory = directory / "uploaded"
        self._is_mounted = False
        self._functions_by_id = {}
        self._file_contents = {}
        self._dockerfile_commands = []
        self._tasks_by_call_id = {}
        self._container_slots = asyncio.Semaphore(MAX_CONTAINER_COUNT)
        self._shutdown_requested = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve_requests()))
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("MODAL_")} | {
            "MODAL_SERVER_URL": f"http://127.0.0.1:{self._socket.getsockname()[1]}",
            "MODAL_TOKEN_ID": "ak-test",
            "MODAL_TOKEN_SECRET": TOKEN_SECRET,
            "MODAL_CONFIG_PATH": str(directory / "no-modal.toml"),
        }

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception_info):
        self._shutdown_requested.set()
        self._thread.join()

    def __mapping__(self):
        """Return grpclib's table of handlers. An RPC without a method gets an empty reply."""
        abstract_methods = dict.fromkeys(api_grpc.ModalClientBase.__abstractmethods__)
        service = type("Service", (api_grpc.ModalClientBase,), abstract_methods)()
        return {
            path: handler._replace(func=self._create_handler(get_rpc_name(path), handler.reply_type))
            for path, handler in service.__mapping__().items()
        }

    @property
    def pinned_versions(self):
        """The version of each distribution that the image installs."""
        return dict(re.findall(r"([\w-]+)==([\w.]+)", " ".join(self._dockerfile_commands)))

    async def EnvironmentGetOrCreate(self, request):
        return {
            "environment_id": "en-1",
            "metadata": {"name": "main", "settings": {"image_builder_version": self.image_builder_version}},
        }

    async def AppCreate(self, request):
        self.app_stopped.clear()
        self._is_mounted = False
        return {"app_id": "ap-1"}

    async def AppGetLogs(self, request):
        return {"app_done": True}

    async def AppClientDisconnect(self, request):
        self._stop_app("AppClientDisconnect")

    async def AppStop(self, request):
        self._stop_app("AppStop")

    async def SecretGetOrCreate(self, request):
        return {"secret_id": "st-1"}

    async def VolumeGetOrCreate(self, request):
        if not (self.volumes_directory / request.deployment_name).is_dir():
            raise GRPCError(Status.NOT_FOUND, "No such Volume")
        return {"volume_id": f"vo-{request.deployment_name}"}

    async def VolumeListFiles(self, request):
        volume_directory = self.volumes_directory / request.volume_id.removeprefix("vo-")
        requested_path = volume_directory / request.path.lstrip("/")
        if not os.path.lexists(requested_path):
            raise GRPCError(Status.NOT_FOUND, "No such file or directory")
        is_directory = get_entry_type(requested_path) == api.FileEntry.DIRECTORY
        entries = [
            api.FileEntry(
                path=str(path.relative_to(volume_directory)),
                type=get_entry_type(path),
                size=path.lstat().st_size,
                mtime=int(path.lstat().st_mtime),
            )
            for path in (requested_path.rglob("*") if is_directory else [requested_path])
        ]
        return {"entries": entries}

    async def MountBatchedCheckExistence(self, request):
        return {"missing_sha256_hex_hashes": set(request.sha256_hex_hashes) - self._file_contents.keys()}

    async def MountPutFile(self, request):
        if request.WhichOneof("data_oneof"):
            self._file_contents[request.sha256_hex] = request.data
        return {"exists": request.sha256_hex in self._file_contents}

    async def MountGetOrCreate(self, request):
        for file in request.files:
            path = self._upload_directory / file.filename.removeprefix("/root/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._file_contents[file.sha256_hex])
        return {"mount_id": "mo-1"}

    async def ImageGetOrCreate(self, request):
        self._dockerfile_commands += request.image.dockerfile_commands
        return {"image_id": "im-1"}

    async def ImageJoinStreaming(self, request):
        log = {"data": f"{IMAGE_BUILD_LOG}\n", "file_descriptor": api.FILE_DESCRIPTOR_STDOUT}
        return {"result": {"status": self.image_build_status}, "task_logs": [log]}

    async def FunctionPrecreate(self, request):
        return {"function_id": f"fu-{request.function_name}", "handle_metadata": HANDLE_METADATA}

    async def FunctionCreate(self, request):
        gpu_type = request.function.resources.gpu_config.gpu_type
        if gpu_type not in GPU_TYPES:
            raise GRPCError(Status.INVALID_ARGUMENT, f'"{gpu_type}" is not a valid GPU type')
        function_id = f"fu-{request.function.function_name}"
        self.functions.append(request.function)
        self._functions_by_id[function_id] = request.function
        return {
            "function_id": function_id,
            "function": request.function,
            "function_data": {"ranked_functions": [{"rank": 1, "function": request.function}]},
            "handle_metadata": HANDLE_METADATA,
        }

    async def FunctionMap(self, request):
        call_id = f"fc-{len(self._tasks_by_call_id)}"
        self._tasks_by_call_id[call_id] = []
        return {"function_call_id": call_id}

    async def FunctionPutInputs(self, request):
        tasks = self._tasks_by_call_id[request.function_call_id]
        function = self._functions_by_id[request.function_id]
        tasks += [asyncio.create_task(self._run_input(function, item)) for item in request.inputs]
        self.max_pending_input_count = max(self.max_pending_input_count, len(tasks))
        return {
            "inputs": [{"idx": item.idx, "input_id": f"in-{item.idx}", "input_jwt": "-"} for item in request.inputs]
        }

    async def FunctionGetOutputs(self, request):
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        tasks = self._tasks_by_call_id[request.function_call_id]
        completed_tasks = [task for task in tasks if task.done()]
        tasks[:] = [task for task in tasks if task not in completed_tasks]
        return {"outputs": [task.result() for task in completed_tasks], "last_entry_id": "1-0"}

    async def _serve_requests(self):
        server = Server([self])
        await server.start(sock=self._socket)
        await asyncio.to_thread(self._shutdown_requested.wait)
        server.close()

    def _create_handler(self, rpc_name, reply_type):
        async def handle_request(stream):
            token_secret = stream.metadata.get("x-modal-token-secret")
            if token_secret != TOKEN_SECRET:
                raise GRPCError(Status.UNAUTHENTICATED, f"Token {token_secret} is not valid")
            request = await stream.recv_message()
            self.rpc_counts[rpc_name] += 1
            fault = self.rpc_faults[rpc_name].pop(0) if self.rpc_faults[rpc_name] else None
            if fault == RESET_STREAM:
                await stream.cancel()
                return
            if fault == NO_REPLY:
                await asyncio.Event().wait()
            if fault:
                raise fault
            fields = await getattr(self, rpc_name)(request) if hasattr(self, rpc_name) else None
            await stream.send_message(reply_type(**fields or {}))

        return handle_request

    def _stop_app(self, rpc_name):
        """Cancel the unfinished inputs, as Modal does for an ephemeral app."""
        for tasks in self._tasks_by_call_id.values():
            self.cancelled_input_count += sum(task.cancel() for task in tasks)
            tasks.clear()
        self.stop_requests.append(rpc_name)
        self.app_stopped.set()

    def _mount_volumes(self):
        self._is_mounted = True
        self.before_mount()
        shutil.rmtree(self.mount_directory, ignore_errors=True)
        if self.volumes_directory.exists():
            shutil.copytree(self.volumes_directory, self.mount_directory, symlinks=True)
        self.after_mount()

    async def _run_input(self, function, item):
        if not self._is_mounted:
            self._mount_volumes()
        payload = item.input.args
        self.inputs.append(payload)
        self.input_gpu_types.append(function.resources.gpu_config.gpu_type)
        if self.should_block(payload):
            self.input_blocked.set()
            while not self.unblock_inputs.is_set():
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
        result = self.override_result(payload) or await self._run_container(function, payload)
        for _ in range(function.retry_policy.retries):
            if result["status"] != "GENERIC_STATUS_SUCCESS":
                self.input_retry_count += 1
                result = self.override_result(payload) or await self._run_container(function, payload)
        return {"idx": item.idx, "input_id": f"in-{item.idx}", "result": result, "data_format": api.DATA_FORMAT_PICKLE}

    async def _run_container(self, function, payload):
        arguments = [self._upload_directory, function.module_name, function.function_name, *self.pinned_versions]
        async with self._container_slots:
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-I", CONTAINER_SCRIPT, *arguments, stdin=PIPE, stdout=PIPE
            )
            try:
                output, _ = await process.communicate(payload)
            finally:
                if process.returncode is None:  # the input was cancelled
                    process.kill()
                    await process.wait()
        status = "GENERIC_STATUS_FAILURE" if process.returncode else "GENERIC_STATUS_SUCCESS"
        return {"status": status, "data": output}
