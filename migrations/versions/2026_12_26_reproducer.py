"""The smallest model that fails as a build did."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("builds", sa.Column("reproducer", sa.JSON(none_as_null=True), nullable=True))
