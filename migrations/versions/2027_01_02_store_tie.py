"""The database's id, which ties it to a blob store."""

import uuid

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    tie = op.create_table(
        "store_tie",
        sa.Column("id", sa.String(length=32), nullable=False),
        sa.Column("store_place", sa.Text(), nullable=True),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_store_tie")),
    )
    op.bulk_insert(tie, [{"id": uuid.uuid4().hex, "used_at": 0.0}])
