"""What clients see while S3 is away, and afterwards."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.support import models
from tests.support.s3 import SECRET, Link, aws_variables
from tests.support.service import PATIENCE, Service, eventually, output, refusal

X = {"x": [[1, 1, 1, 1]]}


def test_an_outage_is_a_503_while_builds_wait_and_loaded_models_go_on(s3, tmp_path):
    url = s3.new_url()
    with (
        Link(s3.port) as link,
        Service(tmp_path, blob_url=url, environment=aws_variables(link.port)) as service,
    ):
        build = service.deploy(models.scale(2), name="kept", backend="onnxruntime")
        kept = s3.keys(url)
        service.deploy(models.scale(3), name="doomed", backend="onnxruntime")
        shutil.rmtree(service.data_dir / "cache" / "blobs")

        link.state = "down"
        assert output(service.infer("kept", X)).tolist() == [[2] * 4]
        refusal(service.upload(models.scale(4), name="refused"), 503, "blob_store_unavailable")
        refusal(service.http.get("/models/refused"), 404)
        refusal(service.http.get(f"/builds/{build['id']}/engine"), 503, "blob_store_unavailable")
        waiting = service.http.post("/models/kept/versions/1/builds", json={}).json()["build"]
        eventually(lambda: "worker: Cannot read from S3" in service.log)
        assert service.http.post("/v2/repository/models/doomed/unload").status_code == 200
        assert "Cannot read from the blob store" in refusal(service.infer("doomed", X), 503)
        assert service.http.delete("/models/doomed").status_code == 204
        assert s3.keys(url) > kept

        link.state = "up"
        build = service.finished(waiting["id"])
        assert build["state"] == "succeeded"
        engine = service.http.get(f"/builds/{build['id']}/engine")
        assert len(engine.content) == build["engine"]["bytes"]
        assert "Traceback" not in service.log
        assert SECRET not in service.log

        (service.data_dir / "cache" / "blobs" / build["engine"]["sha256"]).write_bytes(b"rot")
        service.restart()
        reply = service.infer("kept", X)
        assert output(reply).tolist() == [[2] * 4]
        assert reply.json()["build"] == build["id"]
        eventually(lambda: s3.keys(url) == kept)


def test_a_hung_delete_stops_no_other_write_and_loses_no_upload(s3, tmp_path, database_url):
    url = s3.new_url()
    settings = {"blob_url": url, "database_url": database_url, "blob_timeout_seconds": PATIENCE}
    with (
        ThreadPoolExecutor() as pool,
        Link(s3.port) as link,
        Service(tmp_path, "--no-builder", environment=aws_variables(link.port), **settings) as api,
    ):

        def upload(factor, name):
            return api.upload(models.scale(factor), name=name, wait=False)

        upload(2, "doomed")
        (doomed,) = s3.keys(url)
        link.deletes_pass.clear()
        deleting = pool.submit(api.http.delete, "/models/doomed")
        assert link.delete_waits.wait(PATIENCE)

        assert upload(3, "other").status_code == 202
        assert "still be deleting" in refusal(upload(2, "again"), 503, "blob_store_unavailable")
        assert not deleting.done()

        again = pool.submit(upload, 2, "again")
        link.deletes_pass.set()
        assert (deleting.result().status_code, again.result().status_code) == (204, 202)
        assert doomed in s3.keys(url)
