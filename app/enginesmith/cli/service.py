"""Commands that run the service."""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from enginesmith.core.errors import Unavailable
from enginesmith.core.targets import Host
from enginesmith.system.imports import quick_imports
from enginesmith.system.logs import configure_logging
from enginesmith.system.processes import spawn
from enginesmith.system.scratch import scratch_folder
from enginesmith.system.settings import (
    PREFIX,
    Settings,
    SettingsError,
    load_settings,
    misspelled_variables,
)

if TYPE_CHECKING:
    from enginesmith.catalog import Catalog

log = logging.getLogger(__name__)

# To start without one of these could leave the service open, or its state in the wrong place.
_GUARDED = ("admin_keys", "infer_keys", "ssl_certfile", "database_url", "blob_url", "data_dir")

DataDir = Annotated[
    str | None, typer.Option(help="Holds SQLite, blobs and caches.", show_default="data")
]
DatabaseUrl = Annotated[str | None, typer.Option(help="postgresql://... in place of SQLite.")]


def serve(
    host: Annotated[str | None, typer.Option(show_default="127.0.0.1")] = None,
    port: Annotated[
        int | None, typer.Option(help="0 picks a free one.", show_default="8000")
    ] = None,
    grpc_port: Annotated[
        int | None, typer.Option(help="Also serve gRPC there.", show_default="off")
    ] = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    workers: Annotated[
        int | None, typer.Option(help="API processes.", show_default="by cores")
    ] = None,
    no_builder: Annotated[
        bool, typer.Option("--no-builder", help="Leave builds to workers.")
    ] = False,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Allow a public address with no key.")
    ] = False,
    ssl_certfile: Annotated[
        str | None, typer.Option(help="Serve TLS with this PEM certificate chain.")
    ] = None,
    ssl_keyfile: Annotated[
        str | None, typer.Option(help="Its key, unless that is in the same file.")
    ] = None,
    root_path: Annotated[
        str | None, typer.Option(help="The prefix that a proxy takes off every path.")
    ] = None,
    forwarded_allow_ips: Annotated[
        str | None,
        typer.Option(help="Proxies to trust: addresses, networks or *.", show_default="loopback"),
    ] = None,
) -> None:
    """Migrate the database, then serve and build. Each flag has an ENGINESMITH_* variable."""
    with quick_imports():
        from enginesmith.builder.worker.main import WorkerTask
        from enginesmith.supervisor.listeners import (
            check_certificate,
            count_api_processes,
            open_listeners,
            require_keys_for_any_origin,
            reserve_grpc_port,
            resolve_address,
        )
        from enginesmith.supervisor.main import Supervisor

    with _explaining_failure():
        settings = load_settings(
            host=host,
            port=port,
            grpc_port=grpc_port,
            data_dir=data_dir,
            database_url=database_url,
            workers=workers,
            no_builder=no_builder or None,
            no_auth=no_auth or None,
            ssl_certfile=ssl_certfile,
            ssl_keyfile=ssl_keyfile,
            root_path=root_path,
            forwarded_allow_ips=forwarded_allow_ips,
        )
        _begin_log(settings, "serve")
        resolve_address(settings)  # A refusal should not wait for the probe.
        check_certificate(settings)
        catalog = _open_catalog(settings)
        require_keys_for_any_origin(settings, has_named_keys=bool(catalog.keys.page(1)))
        machine = _probe(settings)
        listeners = open_listeners(settings, count_api_processes(settings, machine))
        grpc = reserve_grpc_port(settings)
        start_worker = partial(
            spawn, "enginesmith.builder.worker.main", WorkerTask(settings, machine)
        )
        with scratch_folder(settings, "serve") as scratch:
            supervisor = Supervisor(settings, machine, catalog, listeners, scratch, grpc)
            asyncio.run(
                supervisor.run(
                    "enginesmith.api.main", None if settings.no_builder else start_worker
                )
            )


def worker(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Only build: take queued builds for this host's runtimes and GPUs."""
    from enginesmith.builder.worker.main import BuildWorker

    with _explaining_failure():
        settings = load_settings(data_dir=data_dir, database_url=database_url)
        _begin_log(settings, "worker")
        _open_catalog(settings)
        BuildWorker(settings, _probe(settings)).run()


def migrate(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Bring the database up to this release, and exit."""
    with _explaining_failure():
        settings = load_settings(data_dir=data_dir, database_url=database_url)
        _begin_log(settings, "migrate")
        _migrated_catalog(settings)


def adopt_store(
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    copy_from: Annotated[
        str | None, typer.Option(help="A folder or s3://bucket/prefix that has the files.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if files are missing, or the store is in use.")
    ] = False,
) -> None:
    """Give the database the store that ENGINESMITH_BLOB_URL names. Stop its hosts first."""
    from enginesmith.catalog.adoption import adopt
    from enginesmith.catalog.blob_store import open_blob_store

    with _explaining_failure():
        settings = load_settings(data_dir=data_dir, database_url=database_url)
        _begin_log(settings, "adopt-store")
        catalog = _migrated_catalog(settings)
        source = open_blob_store(replace(settings, blob_url=copy_from)) if copy_from else None
        adopt(settings, catalog.blobs.ownership, catalog.blobs.store, source, force)
    typer.echo(f"{catalog.blobs.store.name} now belongs to this database alone.")


def _migrated_catalog(settings: Settings) -> "Catalog":
    from enginesmith.catalog import Catalog
    from enginesmith.catalog.one_machine import claim_for_this_machine

    catalog = Catalog(settings)
    if file := catalog.database.file:
        claim_for_this_machine(file)
    catalog.database.migrate()
    return catalog


def _open_catalog(settings: Settings) -> "Catalog":
    """Migrates the database, and refuses a blob store that is not its own."""
    from enginesmith.catalog.blob_store import StoreAway
    from enginesmith.catalog.ownership import StoreMismatch

    catalog = _migrated_catalog(settings)
    try:
        catalog.blobs.ownership.require()
    except StoreMismatch:
        raise
    except (StoreAway, OSError) as error:
        # Stored engines can still serve, and each write to the store makes this check again.
        log.warning("The blob store's owner is not checked yet: %s", error)
    return catalog


def _begin_log(settings: Settings, process: str) -> None:
    configure_logging(settings, process)
    for given, meant in misspelled_variables().items():
        name = meant.removeprefix(PREFIX).lower()
        if name in _GUARDED and not os.environ.get(meant, "").strip():
            raise SettingsError(f"{given} is not a setting. Rename it to {meant}, or unset it.")
        log.warning("%s is not a setting, and is ignored. Did you mean %s?", given, meant)


def _probe(settings: Settings) -> Host:
    from enginesmith.backends.probe import probe_host

    host = probe_host(settings)
    if absent := set(settings.build_gpus) - {gpu.index for gpu in host.gpus}:
        raise SettingsError(
            f"ENGINESMITH_BUILD_GPUS names GPU {min(absent)}, but this host shows "
            f"{len(host.gpus)}, counted from 0."
        )
    for runtime in host.runtimes:
        if runtime.can_run:
            log.info(
                "Runs %s%s", runtime.target, f", on GPU {runtime.gpu.index}" if runtime.gpu else ""
            )
        elif not (host.has_gpu and runtime.target.backend == "tensorrt"):
            is_expected = not host.has_gpu and settings.default_backend != "tensorrt"
            level = logging.INFO if is_expected else logging.WARNING
            log.log(level, "Cannot run %s engines. %s", runtime.target.name, runtime.reason)
    for warning in host.warnings:
        log.warning("%s %s", warning.message, warning.fix)
    return host


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except (SettingsError, Unavailable, OSError) as error:
        typer.echo(f"enginesmith: {error}", err=True)
        raise typer.Exit(2) from None
