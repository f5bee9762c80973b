"""Finds the options in each stored fix, which 0.1.0 and 0.2.0 read from its words."""

import json
import re
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

_OPTION = re.compile(
    r"(?:-F (?=\w+=@))?\b(backend|precision|fallback|dynamic_batch|refit|tolerance|max_length"
    r"|profiles|image|pad|dims|opt_shapes|boxes|pooling|task|sample|labels|stage)=(\S*[^\s.,:;])"
)
# The other options need a file, or a choice that only the model's owner can make.
_FOR_REBUILDS = {
    "backend",
    "precision",
    "fallback",
    "dynamic_batch",
    "tolerance",
    "max_length",
    "profiles",
}
_AFTER_UPLOAD = re.compile(r"\bupload\b[^.]*(?<!or use )(?<!or try )$", re.IGNORECASE)

builds = sa.table(
    "builds",
    sa.column("number"),
    sa.column("state"),
    sa.column("backend"),
    sa.column("options", sa.JSON),
    sa.column("findings", sa.JSON),
)


def upgrade() -> None:
    connection = op.get_bind()
    for number in connection.scalars(sa.select(builds.c.number)).all():
        build = connection.execute(builds.select().filter_by(number=number)).one()
        findings = [_converted(finding, _in_force(build)) for finding in build.findings]
        connection.execute(builds.update().filter_by(number=number).values(findings=findings))


def _in_force(build: sa.Row[Any]) -> dict[str, Any]:
    """Returns the values that a rebuild would gain nothing by."""
    options = dict(build.options)
    if options.get("fallback") and (build.state == "failed" or build.backend == "onnxruntime"):
        options["backend"] = "onnxruntime"
    return options | {"fallback": True} if build.state == "succeeded" else options


def _converted(finding: dict[str, Any], in_force: dict[str, Any]) -> dict[str, Any]:
    words = finding.get("fix") or ""
    parts: list[Any] = []
    offered: dict[str, str] = {}
    taken = 0
    for start, end, name, value in _mentions(words):
        is_enough = name in _FOR_REBUILDS and not _AFTER_UPLOAD.search(words[:start])
        is_offered = is_enough and not offered and str(in_force.get(name)).lower() != value
        if name == "profiles" and value.startswith("{"):
            # The words held only the mended profile, and a rebuild would have lost the others.
            value = _with_others(json.loads(value), in_force.get("profiles", {}))
        parts += (words[taken:start], {"name": name, "value": value, "offered": is_offered})
        offered |= {name: value} if is_offered else {}
        taken = end
    parts = [part for part in (*parts, words[taken:]) if part]
    return finding | {
        "fix": "".join(map(_spelled, parts)) or None,
        "options": offered,
        "fix_parts": parts,
    }


def _spelled(part: Any) -> str:
    if isinstance(part, str):
        return part
    return ("-F " if part["value"].startswith("@") else "") + f"{part['name']}={part['value']}"


def _mentions(words: str) -> Iterator[tuple[int, int, str, str]]:
    """Yields the start, end, name and value of each option that the words name."""
    end = 0
    while found := _OPTION.search(words, end):
        end = found.end()
        if found[2].startswith("{"):
            try:
                end = json.JSONDecoder().raw_decode(words, found.start(2))[1]
            except ValueError:  # It shows a form to fill in, and is no value.
                continue
        yield found.start(), end, found[1], words[found.start(2) : end]


def _with_others(mended: dict[str, Any], stated: dict[str, Any]) -> str:
    return json.dumps(stated | mended, ensure_ascii=False)
