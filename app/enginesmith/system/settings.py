"""The operator's settings. Each has an ENGINESMITH_* variable; docs/operations.md lists them."""

import difflib
import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Literal, get_origin, get_type_hints

import msgspec

PREFIX = "ENGINESMITH_"

Positive = Annotated[int, msgspec.Meta(gt=0)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=10**8)]
CudaBinding = Literal["cuda-bindings", "pycuda"]


class SettingsError(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 8000
    # None serves no gRPC.
    grpc_port: Annotated[int, msgspec.Meta(ge=0, le=65535)] | None = None
    # PEM files, for HTTP and gRPC. The key may be in the certificate's file.
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    # The prefix that a proxy takes off every path.
    root_path: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._~/-]*$")] = ""
    # The proxies whose X-Forwarded-Proto and X-Forwarded-For are believed.
    forwarded_allow_ips: tuple[str, ...] = ("127.0.0.1", "::1")
    # API processes. None chooses by the host's cores and GPUs.
    workers: Positive | None = None
    no_builder: bool = False
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    # An inference that takes this long is logged.
    slow_ms: Annotated[float, msgspec.Meta(ge=0, le=10**11)] = 1000
    drain_seconds: Seconds = 25
    # A child process that neither answers nor uses a CPU for this long is replaced.
    stall_seconds: Seconds = 30

    data_dir: str = "data"
    database_url: str | None = field(default=None, repr=False)
    # A shared folder or s3://bucket/prefix. None keeps blobs in the data folder.
    blob_url: str | None = field(default=None, repr=False)
    # With S3: this host's copies of blobs, and the deadline of one request.
    blob_cache_mb: Positive = 20480
    blob_timeout_seconds: Seconds = 30

    admin_keys: tuple[str, ...] = field(default=(), repr=False)
    infer_keys: tuple[str, ...] = field(default=(), repr=False)
    no_auth: bool = False
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()

    max_upload_bytes: Positive = 16 * 2**30
    max_request_bytes: Positive = 256 * 2**20
    max_reply_bytes: Annotated[int, msgspec.Meta(gt=0, lt=2**32)] = 2**31
    max_image_pixels: Positive = 2**26
    max_sequences: Positive = 4096
    sequence_idle_seconds: Positive = 60
    # The operator's word that all requests with one sequence id reach the same host.
    sequences_stay_on_host: bool = False
    max_texts: Positive = 2048
    max_text_bytes: Positive = 4 * 2**20
    max_log_bytes: Positive = 4 * 2**20
    max_queued_builds: Positive = 1000
    # Per API process: requests waiting for one engine, and the bytes of all waiting requests.
    # Replies that wait to be read get as many bytes again.
    max_queue: Positive = 1024
    max_queue_bytes: Positive = 512 * 2**20
    request_timeout_ms: Positive = 60_000

    default_backend: Literal["auto", "tensorrt", "onnxruntime"] = "auto"
    build_timeout_seconds: Seconds = 3600
    # A small model's compile is stopped after this long with no progress. Larger ones get more.
    compile_stall_seconds: Seconds = 180
    # For each search for the nodes at fault. 0 turns them off.
    reduce_seconds: Annotated[float, msgspec.Meta(ge=0, le=10**8)] = 300
    # None allows a build three quarters of the host's memory.
    build_memory_mb: Positive | None = None
    # On each device, where memory allows. None is one for every three cores.
    builds_at_once: Positive | None = None
    # How long a build waits for GPU memory that other processes hold.
    gpu_wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=10**8)] = 600
    build_lease_seconds: Seconds = 20
    plugin_dir: str | None = None

    cuda: CudaBinding = "cuda-bindings"
    gpu_jpeg: bool = False
    # GPUs, by index, that only build. By default all of them both build and serve.
    build_gpus: tuple[int, ...] = ()
    # For the engines on each device. None allows 80% of its memory.
    memory_budget_mb: Positive | None = None
    # For the runs of one runner on the CPU. None allows half of the budget.
    run_memory_mb: Positive | None = None
    # For the warm shapes of one engine, and never more than half of the budget.
    ladder_memory_mb: Positive = 10240
    shared_memory_mb: Positive = 128
    # How long a runner and an API process stay awake after a request to a GPU engine.
    busy_poll_ms: Annotated[float, msgspec.Meta(ge=0, le=1000)] = 2
    load_timeout_seconds: Seconds = 900
    batch_timeout_seconds: Seconds = 120

    # Lets admins upload Python code, which the service then runs.
    pipelines: bool = False
    # For each of a pipeline's processes.
    pipeline_memory_mb: Positive = 4096

    def without_secrets(self) -> "Settings":
        return replace(self, database_url=None, blob_url=None, admin_keys=(), infer_keys=())

    @property
    def data_path(self) -> Path:
        return Path(self.data_dir)

    @property
    def cache_path(self) -> Path:
        return self.data_path / "cache"


def load_settings(environ: Mapping[str, str] = os.environ, **flags: object) -> Settings:
    """Reads the settings. Flags that are not None win over variables."""
    values: dict[str, object] = {}
    for name, kind in get_type_hints(Settings, include_extras=True).items():
        variable = PREFIX + name.upper()
        value = flags.get(name)
        if value is None:
            value = environ.get(variable, "")
        if isinstance(value, str):
            value = _read_text(value.strip(), kind)
        if value is not None:
            try:
                values[name] = msgspec.convert(value, kind, strict=False)
            except msgspec.ValidationError as error:
                raise SettingsError(f"{variable} or its flag is wrong: {error}") from None
    for name in ("data_dir", "plugin_dir", "ssl_certfile", "ssl_keyfile"):
        if path := values.get(name, getattr(Settings, name)):
            values[name] = str(Path(str(path)).expanduser().absolute())
    segments = str(values.get("root_path", "")).split("/")
    values["root_path"] = "".join(f"/{segment}" for segment in segments if segment)
    settings = msgspec.convert(values, Settings)
    _check_proxies(settings.forwarded_allow_ips)
    return settings


def _check_proxies(proxies: tuple[str, ...]) -> None:
    """Refuses a host name or a mistyped network, which uvicorn would take and never match."""
    if proxies == ("*",):
        return
    try:
        for proxy in proxies:
            ipaddress.ip_network(proxy)
    except ValueError as error:
        raise SettingsError(
            f"{PREFIX}FORWARDED_ALLOW_IPS or its flag is wrong: {error}. List addresses and "
            "networks, such as 10.0.0.7,172.16.0.0/12, or give * alone."
        ) from None


def misspelled_variables(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Maps each misspelled variable to the one that was probably meant.

    The prefix has other users, so not every unknown one counts.
    """
    known = [setting.name.upper() for setting in fields(Settings)]
    given = [name.removeprefix(PREFIX) for name in environ if name.startswith(PREFIX)]
    return {
        PREFIX + name: PREFIX + meant
        for name in given
        for meant in difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.8)
        if name != meant
    }


def _read_text(text: str, kind: object) -> object:
    if not text:
        return None
    if get_origin(kind) is tuple:
        return [item.strip() for item in text.split(",") if item.strip()]
    return text.lower() if kind is bool or get_origin(kind) is Literal else text
