"""What an operator sees of a store that is not the database's, and the move from folder to S3."""

from tests.support.models import scale
from tests.support.operations import NO_GPU, factor_of, stored_blobs
from tests.support.s3 import aws_variables
from tests.support.service import PATIENCE, Process, Service


def test_wrong_pairs_do_not_start_and_a_folder_moves_to_s3(tmp_path, postgres, s3):
    database, bucket = postgres.new_database(), s3.new_url()
    environment = NO_GPU | aws_variables(s3.port)

    def run(*arguments, status, host="first", **settings):
        settings = {"database_url": database, "environment": environment, **settings}
        with Process(tmp_path / host, *arguments, **settings) as command:
            assert command.process.wait(PATIENCE) == status
        assert "Traceback" not in command.log
        return command.log

    with Service(tmp_path / "first", database_url=database, environment=NO_GPU) as first:
        first.deploy(scale(2), name="m")
        folder = first.data_dir / "blobs"
        assert "same ENGINESMITH_BLOB_URL" in run("serve", "--port", "0", status=2, host="second")
        staging = run("worker", status=2, host="staging", database_url=None, blob_url=folder)
        assert f"adopt-store --copy-from {folder}" in staging

    assert "--copy-from" in run("adopt-store", status=2, blob_url=bucket)
    run("adopt-store", "--copy-from", "data/blobs", status=0, blob_url=bucket)
    assert s3.keys(bucket) == stored_blobs(first)
    run("worker", status=2)

    settings = {"database_url": database, "blob_url": bucket, "environment": environment}
    with Service(tmp_path / "second", "--no-builder", **settings) as second:
        assert factor_of(second, "m") == 2
        clone = run("worker", status=2, database_url=postgres.copy_of(database), blob_url=bucket)
        assert "another copy of this database" in clone
        assert second.http.delete("/models/m").status_code == 204
    assert s3.keys(bucket) == set()
