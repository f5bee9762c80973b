"""Each model's histogram of shapes, which every host adds to."""

from collections.abc import Mapping

from sqlalchemy import Connection, select

from enginesmith.catalog.database import Database
from enginesmith.catalog.tables import models, traffic, versions
from enginesmith.core.traffic import Seen, merge


class Traffic:
    def __init__(self, database: Database) -> None:
        self._database = database

    def read(self, model: str) -> list[Seen]:
        with self._database.read() as connection:
            return _read(connection, model)

    def add(self, histograms: Mapping[str, list[Seen]]) -> None:
        with self._database.write() as connection:
            for model in sorted(histograms):
                # The model's row is the lock, as its histogram may not exist yet.
                connection.execute(select(models.c.name).filter_by(name=model).with_for_update())
                if connection.scalar(select(versions.c.version).filter_by(model=model).limit(1)):
                    total = {"histogram": merge(_read(connection, model), histograms[model])}
                    row = self._database.upsert(traffic).values(model=model, **total)
                    connection.execute(
                        row.on_conflict_do_update(index_elements=["model"], set_=total)
                    )


def _read(connection: Connection, model: str) -> list[Seen]:
    return connection.scalar(select(traffic.c.histogram).filter_by(model=model)) or []
