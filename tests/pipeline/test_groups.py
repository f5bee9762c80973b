"""A pipeline's models load, stay and leave with it."""

from tests.support.models import scale
from tests.support.operations import NO_GPU, ONES, factor_of, is_gone, serving
from tests.support.pipelines import CHAIN, RETURNING, deploy_pipeline, run_code
from tests.support.service import Service, eventually, refusal


def test_a_group_is_loaded_whole_or_refused(tmp_path, postgres):
    settings = {"data_dir": tmp_path / "data", "database_url": postgres.new_database()}
    settings |= {"environment": NO_GPU}

    def states(service):
        return {serving(service, name)["state"] for name in ("double", "triple", "chain")}

    with Service(tmp_path, pipelines=True, **settings) as service:
        for name, factor in (("double", 2), ("triple", 3)):
            service.deploy(scale(factor), name=name)
            assert service.http.patch(f"/models/{name}", json={"isolated": True}).is_success
        deploy_pipeline(service, CHAIN, name="chain", uses="double,triple")
        refusal(service.http.delete("/models/double/versions/1"), 409, "in_use")
        for name in ("double", "triple"):
            assert service.http.post(f"/v2/repository/models/{name}/unload").is_success
        eventually(lambda: states(service) == {"unloaded"})
        assert service.http.post("/v2/repository/models/chain/load").is_success
        assert states(service) == {"ready"}

        # Its models come back after a crash, and so does an API process. That one reuses the
        # shared memory, so a pipeline that has kept an array there must start afresh, even if busy.
        deploy_pipeline(service, RETURNING, name="returning")
        code = """
        notes.update(inputs)
        asyncio.get_running_loop().call_later(0.05, exec, "while True: pass")
        return {}
        """
        assert run_code(service, code, x=[0.5] * 8192).is_success
        keeper = service.runner("returning")
        eventually(lambda: keeper.status() == "running")
        service.runner("triple").kill()
        service.children("api.main")[0].kill()
        with service.client() as fresh:
            eventually(lambda: service.infer("chain", ONES, fresh).is_success)
        assert is_gone(keeper)

    with Service(
        tmp_path, "--no-builder", pipelines=True, memory_budget_mb=100, **settings
    ) as small:
        message = refusal(small.infer("chain", ONES), 503, "cannot_run_here")
        assert "do not fit in the budget of 100 MiB together: 'double'" in message
        assert (factor_of(small, "double"), factor_of(small, "triple")) == (2, 3)

    with Service(tmp_path, "--no-builder", **settings) as plain:
        assert "ENGINESMITH_PIPELINES" in refusal(plain.infer("chain", ONES), 503)
        assert plain.children("pipeline.main") == []
