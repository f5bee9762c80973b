"""A model's replicas, and its wish for a runner of its own."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("models", sa.Column("replicas", sa.Integer(), nullable=False, server_default="1"))
    isolated: sa.Column[bool] = sa.Column(
        "isolated", sa.Boolean(), nullable=False, server_default=sa.false()
    )
    op.add_column("models", isolated)
