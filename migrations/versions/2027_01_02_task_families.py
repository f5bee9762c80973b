"""Each signature names its family of tasks, and holds what that stored under one key."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    builds = sa.table("builds", sa.column("id"), sa.column("signature", sa.JSON))
    connection = op.get_bind()
    has_one = builds.c.signature.is_not(None)
    # One at a time, as labels and defaults can make a signature large.
    for build in connection.scalars(sa.select(builds.c.id).where(has_one)).all():
        this = builds.c.id == build
        signature = connection.execute(sa.select(builds.c.signature).where(this)).scalar_one()
        detector, text = signature.pop("detector", None), signature.pop("text", None)
        if detector:
            signature |= {"family": "detection", "task": detector}
        elif text:
            signature |= {"family": "text", "task": text}
        elif signature.get("images"):
            signature |= {"family": "pictures"}
        else:
            continue
        connection.execute(sa.update(builds).where(this).values(signature=signature))
