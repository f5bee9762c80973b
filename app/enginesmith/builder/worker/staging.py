"""Lays out a build's files from the blob store."""

import shutil
from dataclasses import replace
from pathlib import Path

from enginesmith.backends.interface import BackendConfig
from enginesmith.builder.job import BuildJob, RecheckSource, RefitSource
from enginesmith.catalog.blob_store import BlobStore, checked_path
from enginesmith.catalog.records import Blob, BuildRecord, Upload
from enginesmith.core.pipelines import CODE_FILE


def stage_job(
    store: BlobStore, build: BuildRecord, upload: Upload, folder: Path, config: BackendConfig
) -> BuildJob:
    job = _plain_job(store, build, upload, folder, config)
    if (origin := build.refit) is None:
        return job
    engine = _copy(store, origin.artifacts.engine, folder / "origin.engine")
    return replace(job, refit=RefitSource(engine, origin.signature, origin.artifacts.recipe))


def stage_recheck(
    store: BlobStore, build: BuildRecord, upload: Upload, folder: Path, config: BackendConfig
) -> BuildJob:
    assert build.signature is not None
    assert build.artifacts is not None
    earlier = RecheckSource(build.signature, build.artifacts.recipe)
    return replace(_plain_job(store, build, upload, folder, config), recheck=earlier)


def _plain_job(
    store: BlobStore, build: BuildRecord, upload: Upload, folder: Path, config: BackendConfig
) -> BuildJob:
    def staged(blob: Blob | None, name: str) -> Path | None:
        return _copy(store, blob, folder / name) if blob else None

    work_dir = folder / "work"
    work_dir.mkdir()
    return BuildJob(
        model=_stage_upload(store, upload, folder / "upload"),
        options=build.options,
        work_dir=work_dir,
        config=config,
        sample=staged(upload.sample, "sample.npz"),
        labels=staged(upload.labels, "labels.txt"),
        tokenizer=staged(upload.tokenizer, "tokenizer.json"),
        examples=staged(upload.examples, "examples.json"),
    )


def _stage_upload(store: BlobStore, upload: Upload, folder: Path) -> Path:
    # Copies, as ONNX and ONNX Runtime refuse external weights behind links.
    folder.mkdir()
    for location, blob in upload.data.items():
        path = (folder / location).resolve()
        path.relative_to(folder.resolve())  # Checked at upload; raises if that ever failed.
        path.parent.mkdir(parents=True, exist_ok=True)
        _copy(store, blob, path)
    model = folder / (CODE_FILE if upload.is_pipeline else "model.onnx")
    while model.exists():
        model = model.with_name(f"_{model.name}")
    return _copy(store, upload.model, model)


def _copy(store: BlobStore, blob: Blob, destination: Path) -> Path:
    """Copies a blob, as a build may outlast the copy in this host's cache."""
    return shutil.copyfile(checked_path(store, blob), destination)
