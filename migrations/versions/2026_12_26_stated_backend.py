"""The backend that an upload with an idempotency key asked for."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("versions", sa.Column("stated_backend", sa.String(length=16), nullable=True))
