"""Which host holds each sequence's state."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "sequence_claims",
        sa.Column("ticket", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("name", sa.LargeBinary(), nullable=False),
        sa.Column("host", sa.String(length=32), nullable=False),
        sa.Column("state", sa.String(length=16), nullable=False),
        sa.Column("renewed_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("ticket", name=op.f("pk_sequence_claims")),
    )
    op.create_index(op.f("ix_sequence_claims_name"), "sequence_claims", ["name"])
    op.create_index(op.f("ix_sequence_claims_host"), "sequence_claims", ["host", "state"])
