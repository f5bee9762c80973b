"""Pipelines for tests, and the means to upload them."""

import json
import textwrap

from tests.support.service import unique_name

ADMIN = "admin-7e1d"
ROW = [[1.0, 2.0, 3.0, 4.0]]

# y = 6 * x, where "double" and "triple" are what their names say.
CHAIN = """
INPUTS = {"x": "FP32[-1,4]"}
OUTPUTS = {"y": "FP32[-1,4]"}

async def infer(inputs, models):
    doubled = await models["double"](x=inputs["x"])
    return await models["triple"](x=doubled["y"])
"""

# Its input `code` is the body of `infer`, so that one upload serves many tests.
ANY = """
import asyncio, os, sys, textwrap, threading, time
import numpy as np
from enginesmith.pipeline import BadRequest, ModelError

notes = {}

def function_of(inputs):
    body = textwrap.indent(textwrap.dedent(inputs.pop("code").item()), " ")
    exec("async def run(inputs, models):\\n" + body, globals(), made := {})
    return made["run"]
"""
RETURNING = f"""{ANY}
async def infer(inputs, models):
    return await function_of(inputs)(inputs, models)
"""
YIELDING = f"""{ANY}
async def infer(inputs, models):
    results = function_of(inputs)(inputs, models)
    try:
        async for result in results:
            yield result
    finally:
        await results.aclose()
"""


def upload_pipeline(service, code, examples=None, data=None, client=None, headers=None, **fields):
    """Returns the response, once the pipeline serves or has failed."""
    content = code if isinstance(code, bytes) else textwrap.dedent(code).lstrip("\n")
    files = [("file", ("code.py", content))]
    files += [("data", pair) for pair in (data or {}).items()]
    files += [("examples", ("examples.json", json.dumps(examples)))] if examples else []
    return (client or service.http).post(
        "/models?wait=true", data={"name": unique_name()} | fields, files=files, headers=headers
    )


def deploy_pipeline(service, code, **fields):
    response = upload_pipeline(service, code, **fields)
    assert response.status_code == 201, response.text
    return response.json()["build"]


def run_code(service, code, model="returning", options=None, **inputs):
    """Has a pipeline made of RETURNING or YIELDING run the code. Returns the response."""
    return service.infer(model, {"code": code, **inputs}, **(options or {}))


def values(response):
    assert response.status_code == 200, response.text
    return {name: output["data"] for name, output in response.json()["outputs"].items()}


def example(x, y):
    return {"request": {"inputs": {"x": x}}, "reply": {"outputs": {"y": {"data": y}}}}
