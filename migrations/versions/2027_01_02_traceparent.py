"""The trace of the request that queued a build."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("builds", sa.Column("traceparent", sa.String(55)))
