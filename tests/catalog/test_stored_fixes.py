"""Findings that 0.1.0 and 0.2.0 stored as words open with their options."""

import json
from dataclasses import replace

import pytest
import sqlalchemy as sa
from alembic import command

from enginesmith.catalog import Catalog
from enginesmith.catalog.tables import builds, models, versions
from enginesmith.core.findings import Finding
from enginesmith.core.fixes import offer
from tests.catalog.stocking import ORDER, add_version

BEFORE, WITH_FIX_OPTIONS = "0011", "0012"
SMALL, LARGE, MENDED = ({"x y": {"min": [1], "opt": [2], "max": [high]}} for high in (4, 99, 40))
FALLBACK = "Cut it. Or serve it on ONNX Runtime with fallback=true."
# The build's options, the stored words, and the options that they offer.
STORED = [
    ({}, None, {}),
    ({}, "Call check_model(path, full_check=True).", {}),
    ({}, FALLBACK, {"fallback": "true"}),
    ({"fallback": True}, FALLBACK, {}),
    ({"fallback": True}, "Use fallback=true or backend=onnxruntime.", {}),
    ({"precision": "fp16"}, "Use precision=model, or fallback=true", {"precision": "model"}),
    ({}, "Set tolerance=0.03. Then", {"tolerance": "0.03"}),
    ({}, "Export it, and upload with precision=fp16.", {}),
    ({}, "Upload a sample, or use backend=onnxruntime.", {"backend": "onnxruntime"}),
    ({}, "Add some: -F sample=@inputs.npz", {}),
    ({}, 'Name one: image={"x": SETTINGS}', {}),
    ({}, f"Use profiles={json.dumps({'a': SMALL})}. Or", {"profiles": json.dumps({"a": SMALL})}),
]


def after_upgrade(settings, stored):
    """Stores a build for each pair of options and finding, as 0.2.0 did."""
    catalog = Catalog(settings)
    with catalog.database.altering() as alembic:
        command.upgrade(alembic, BEFORE)
        connection = alembic.attributes["connection"]
        old = sa.MetaData()
        old.reflect(connection)

        def insert(table, **values):
            connection.execute(old.tables[table.name].insert().values(values))

        insert(models, name="m", last_version=1, keep_loaded=False)
        insert(versions, model="m", version=1, upload={}, created_at=sa.func.now())
        for index, (options, finding) in enumerate(stored):
            insert(
                builds,
                id=f"b{index}",
                model="m",
                version=1,
                backend="tensorrt",
                state="failed",
                phase="check",
                fraction=0,
                created_at=sa.func.now(),
                attempt=1,
                lost_attempts=0,
                options=options,
                findings=[{"severity": "error", "code": "c", "message": "It fails."} | finding],
            )
    with catalog.database.altering() as alembic:
        command.upgrade(alembic, WITH_FIX_OPTIONS)
        rows = sa.select(builds.c.findings).order_by(builds.c.number)
        found = alembic.attributes["connection"].scalars(rows).all()
    catalog.database.close()
    return [finding for (finding,) in found]


@pytest.mark.parametrize("extra", [{}, {"options": {}}], ids=["0.1.0", "0.2.0"])
def test_a_stored_fix_keeps_its_words_and_offers_what_can_help(settings, extra):
    stored = [(options, {"fix": words, "node": "n"} | extra) for options, words, _ in STORED]
    opened = [(one.fix, one.options, one.node) for one in after_upgrade(settings, stored)]
    assert opened == [(words, offered, "n") for _, words, offered in STORED]


def test_a_stored_fix_for_one_profile_gains_the_others(settings):
    options = {"profiles": {"small": SMALL, "large": LARGE}}
    fix = f"The model runs this profile: profiles={json.dumps({'large': MENDED})}"
    (finding,) = after_upgrade(settings, [(options, {"fix": fix})])
    assert json.loads(finding.options["profiles"]) == {"small": SMALL, "large": MENDED}
    assert finding.fix.endswith(finding.options["profiles"])


def test_a_finding_is_stored_as_hosts_of_0_2_read_it_and_theirs_open(catalog, tmp_path):
    finding = Finding("warning", "c", "It is slow.", offer("Use {}.", fallback=True))
    build, _ = add_version(catalog, tmp_path, order=replace(ORDER, warnings=[finding]))
    raw = sa.table("builds", sa.column("findings", sa.JSON))
    with catalog.database.write() as connection:
        (stored,) = connection.scalar(raw.select())
        del stored["fix_parts"]
        connection.execute(raw.update().values(findings=[stored]))
    assert (stored["fix"], stored["options"]) == ("Use fallback=true.", {"fallback": "true"})
    assert catalog.builds.get(build.id).findings[0].fix_parts == ["Use fallback=true."]
