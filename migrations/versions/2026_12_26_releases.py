"""Staging, canaries and shadows, and the speed of builds."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for table in ("versions", "builds"):
        staged: sa.Column[bool] = sa.Column(
            "staged", sa.Boolean(), nullable=False, server_default=sa.false()
        )
        op.add_column(table, staged)
    for column in ("canary", "shadow", "failed_canary"):
        op.add_column("models", sa.Column(column, sa.JSON(), nullable=True))
    for column in ("speed", "precisions"):
        op.add_column("builds", sa.Column(column, sa.JSON(), nullable=True))
