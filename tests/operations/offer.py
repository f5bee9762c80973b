"""What a release offers to its users, read from whichever enginesmith Python imports."""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path

import typer.main
from prometheus_client.parser import text_string_to_metric_families

import enginesmith
from enginesmith.cli import app
from enginesmith.cli.service import Settings  # Its own module is not the same in every release.
from tests.operations.error_codes import error_codes
from tests.support.models import graph, scale
from tests.support.operations import ONES, endless

PACKAGE = Path(enginesmith.__file__).parent


def read_offer(service):
    """Each list of words is one string, so that the file stays short."""
    provoked, document = _provoke_errors(service), service.http.get("/openapi.json").json()
    return {
        "commands": _commands(typer.main.get_command(app), "enginesmith"),
        "settings": [f"ENGINESMITH_{one.name.upper()}" for one in dataclasses.fields(Settings)],
        "error codes": sorted(error_codes(PACKAGE) | provoked),
        "finding codes": sorted(_finding_codes()),
        "metrics": _metrics(service.http.get("/metrics").text),
        "routes": {
            f"{method.upper()} {path}": _route(operation)
            for path, operations in document["paths"].items()
            for method, operation in operations.items()
        },
        "bodies": {
            name: _grouped(_outline(schema))
            for name, schema in document["components"]["schemas"].items()
        },
    }


def promises(offer):
    """One line for each. A body's name is internal, so its fields stand under each route."""

    def spell(prefix, parts, is_reply):
        for path, words in parts.items():
            for word in words.split():
                if word.startswith("@"):
                    yield from spell(prefix + path, offer["bodies"][word[1:]], is_reply)
                elif not (is_reply and word == "optional"):
                    yield f"{prefix}{path}: {word}"

    lines = {
        f"{kind}: {name}"
        for kind in ("settings", "error codes", "finding codes")
        for name in offer[kind]
    }
    for kind in ("commands", "metrics"):
        lines |= {*offer[kind], *spell("", offer[kind], False)}
    for route, parts in offer["routes"].items():
        for part, words in parts.items():
            lines |= {route, *spell(f"{route} ", {part: words}, part.startswith("reply"))}
    return lines


def _provoke_errors(service):
    """Those whose codes are put together at run time. This also fills every metric."""
    name, http = service.deploy(scale())["model"], service.http
    assert service.infer(name, ONES).is_success
    assert service.infer(name, {"x": [1]}).is_error
    unknown = graph("g (float[1] x) => (float[1] y) { y = Unheard(x) }")
    failed, key = service.upload(unknown), {"Idempotency-Key": name}
    queued = service.upload(endless(), headers=key, wait=False).json()["build"]
    http.post(f"/builds/{queued['id']}/cancel")
    cancelled = http.post("/models?wait=true", headers=key)
    replies = (failed, cancelled, http.get("/nowhere"), http.put("/models"))
    return {reply.json()["code"] for reply in replies}


def _finding_codes():
    """Other tests hold these two pages to the codes in use."""
    docs = PACKAGE.parents[1] / "docs"
    findings = (docs / "findings.md").read_text().partition("\n## ")[2]
    tables = findings + (docs / "repairs.md").read_text()
    return set(re.findall(r"^\| `(\w+)` \|", tables, re.MULTILINE))


def _commands(command, name):
    words = []
    for given in command.params:
        if given.param_type_name == "option":
            words += [*given.opts, *given.secondary_opts, *([given.envvar] if given.envvar else [])]
    arguments = sum(given.param_type_name == "argument" for given in command.params)
    words += [f"argument-{number + 1}" for number in range(arguments)]
    found = {name: " ".join(words)}
    for word, inner in getattr(command, "commands", {}).items():
        found |= _commands(inner, f"{name} {word}")
    return found


def _metrics(text):
    kinds = dict(re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE))
    labels = defaultdict(set)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels[sample.name if sample.name in kinds else family.name] |= set(sample.labels)
    return {name: " ".join([kind, *sorted(labels[name])]) for name, kind in kinds.items()}


def _route(operation):
    parts = []
    for given in operation.get("parameters", ()):
        if given["in"] != "path":
            name = f"{given['in']} {given['name'].lower()}"
            parts += _outline(given["schema"], name)
            parts += [] if given.get("required") else [(name, "optional")]
    bodies = {f"reply {status}": reply for status, reply in operation["responses"].items()}
    for name, body in ({"request": operation.get("requestBody", {})} | bodies).items():
        if "$ref" in body:
            parts.append(("errors", name.removeprefix("reply ")))
        elif body:
            parts += [(name, word) for word in ("exists", *map(str.lower, body.get("headers", ())))]
        for kind, content in body.get("content", {}).items():
            parts += _outline(content.get("schema", {}), f"{name} {kind}")
    return _grouped(parts)


def _outline(schema, path=""):
    """Pairs of a field's path and a word: a type, a value, `optional`, or @ and a body's name."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        yield path, "@" + schema["$ref"].rpartition("/")[2]
    if "type" in schema:
        yield path, schema["type"]
    for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield path, f"={value}"
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _outline(choice, path)
    for name, field in schema.get("properties", {}).items():
        yield from list(_outline(field, f"{path}.{name}")) or [(f"{path}.{name}", "any")]
        if name not in schema.get("required", ()):
            yield f"{path}.{name}", "optional"
    for item in (schema.get("items"), *schema.get("prefixItems", ())):
        yield from _outline(item, f"{path}[]")
    yield from _outline(schema.get("additionalProperties"), f"{path}.*")


def _grouped(pairs):
    words = defaultdict(dict)
    for path, word in pairs:
        words[path][word] = None
    return {path: " ".join(found) for path, found in words.items()}
