"""Migrations, and a database that cannot be used."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic import command
from alembic.migration import MigrationContext
from alembic.operations import Operations

from enginesmith.catalog import Catalog
from enginesmith.catalog.database import Database, DatabaseAway
from enginesmith.catalog.queue import Queue
from enginesmith.system.settings import Settings, SettingsError
from tests.catalog.stocking import CPU, add_version
from tests.support.postgres import Postgres


def test_the_migrations_match_the_tables(catalog):
    with catalog.database.altering() as alembic:
        command.check(alembic)


def test_hosts_that_start_together_migrate_once(settings):
    catalogs = [Catalog(settings) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda catalog: catalog.database.migrate(), catalogs))
    assert catalogs[0].models.page(1) == []
    for catalog in catalogs:
        catalog.database.close()


def test_altering_a_table_keeps_the_rows_that_refer_to_it(catalog, tmp_path):
    build, _ = add_version(catalog, tmp_path)
    with catalog.database.altering() as alembic:
        operations = Operations(MigrationContext.configure(alembic.attributes["connection"]))
        with operations.batch_alter_table("versions") as table:
            table.alter_column("created_at", nullable=True)
    assert catalog.builds.get(build.id) == build
    catalog.models.delete("m")
    assert catalog.builds.count_by_state() == {}


def test_a_database_from_a_newer_release_is_refused(catalog):
    with catalog.database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = 'later'")
    with pytest.raises(SettingsError, match="newer enginesmith"):
        catalog.database.migrate()


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / "enginesmith.db").write_text("notes\n" * 1000)
    with pytest.raises(DatabaseAway, match="not a database"):
        Catalog(Settings(data_dir=str(tmp_path))).database.migrate()


@pytest.mark.parametrize(
    "url", ["mysql://u:hunter2@h/d", "sqlite://", "sqlite:///:memory:", "u:hunter2@h"]
)
def test_a_wrong_url_is_refused_without_being_repeated(url):
    with pytest.raises(SettingsError, match="database URL") as caught:
        Database(url)
    assert "hunter2" not in str(caught.value)


def test_a_lease_that_ran_out_in_an_outage_can_still_be_renewed(tmp_path):
    with Postgres() as server:
        url = server.new_database()
        catalog = Catalog(
            Settings(data_dir=str(tmp_path), database_url=url, build_lease_seconds=300)
        )
        catalog.database.migrate()
        add_version(catalog, tmp_path)
        build = Queue(catalog.database, lease_seconds=-1).claim([CPU])
        server.stop()
        with pytest.raises(DatabaseAway):
            catalog.queue.recover_lost()
        server.start()
        catalog.queue.recover_lost()
        catalog.queue.report(build, "compile", 0.5, "")
        assert catalog.builds.get(build.id).state == "running"
        catalog.database.close()
