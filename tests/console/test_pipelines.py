"""A pipeline is uploaded, shown, tried and rebuilt."""

from tests.console.browsing import as_file, expect
from tests.console.test_keys import sign_in
from tests.support.pipelines import ADMIN

MEASURING = b"""
from pathlib import Path
INPUTS = {"page": "FILE", "factor": "FP32?"}
async def infer(inputs, models):
    size = len(inputs["page"]) * inputs.get("factor", 1)
    doubled = await models["double"](x=[[size]])
    return {"said": f"{doubled['y'].item():g} {Path(__file__).with_name('unit.txt').read_text()}"}
"""


def test_a_pipeline_in_the_console(open_console, pipeline_service):
    console = open_console(pipeline_service)
    console.expected_errors += ["status of 401"]
    console.visit("upload/measuring")
    sign_in(console, ADMIN)
    files = [as_file("unit.txt", b"pints"), as_file("measuring.py", MEASURING)]
    console.field("Model file").set_input_files(files)
    console.field("Uses").fill("double")
    console.button("Upload and build").click()
    assert console.ended_build()["pipeline"]["uses"] == {"double": 1}
    expect(console.card("Uses")).to_contain_text("double")

    console.visit("models/measuring/try")
    console.field("page").set_input_files([as_file("page.wav", b"abc")])
    console.field("factor").fill("1.5")
    console.button("Send").click()
    expect(console.card("Answer")).to_contain_text("9 pints")

    console.visit("models/chain/try")
    console.button("Send").click()
    expect(console.card("Answer")).to_contain_text("FP32")
    console.visit("models/chain/traffic")
    expect(console.card("Shapes against profiles")).to_have_count(0)
    console.visit("models/measuring")
    console.link("Rebuild").click()
    console.field("Tolerance").fill("0.5")
    console.button("Queue the build").click()
    assert console.ended_build()["options"]["tolerance"] == 0.5
