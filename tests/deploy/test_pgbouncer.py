"""Behind a pooler, each transaction may get another session."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.models import scale
from tests.support.operations import NO_GPU, factor_of
from tests.support.service import Service


def test_the_service_works_behind_pgbouncer_in_transaction_mode(postgres, tmp_path):
    with (
        postgres.behind_pgbouncer() as url,
        Service(tmp_path, database_url=url, environment=NO_GPU) as service,
    ):
        service.deploy(scale(2), name="m")
        # Often enough that a driver would prepare their statements.
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(service.http.get, ["/models/m", "/builds"] * 30))
        assert [reply.text for reply in replies if reply.is_error] == []
        assert factor_of(service, "m") == 2
        assert service.http.delete("/models/m").status_code == 204
        assert "prepared statement" not in service.log
