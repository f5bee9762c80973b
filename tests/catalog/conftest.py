import pytest

from enginesmith.catalog import Catalog
from enginesmith.system.settings import Settings


@pytest.fixture
def settings(tmp_path, database_url):
    return Settings(data_dir=str(tmp_path / "data"), database_url=database_url)


@pytest.fixture
def catalog(settings):
    opened = Catalog(settings)
    opened.database.migrate()
    yield opened
    opened.database.close()
