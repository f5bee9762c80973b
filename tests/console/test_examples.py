"""An upload's examples verify its build, and are the request that the console starts from."""

import json

from tests.console.browsing import as_file, expect
from tests.examples.test_guard import TEXTS, b64, embeddings, example, part
from tests.support import pictures, text
from tests.support.models import scale
from tests.support.service import unique_name


def test_examples_are_uploaded_and_offered(console, service):
    name, examples = unique_name(), [example({"x": [[7, 5, 3, 1]]}, {"y": [[14, 10, 6, 2]]})]
    console.visit(f"upload/{name}")
    files = [
        as_file("model.onnx", scale(2)),
        as_file("examples.json", json.dumps(examples).encode()),
    ]
    console.field("Model file").set_input_files(files)
    console.button("Upload and build").click()
    assert console.ended_build()["verification"]["end_to_end"]
    expect(console.page.get_by_text("Verified end to end, on 1 example.")).to_be_visible()
    console.visit(f"models/{name}/try")
    expect(console.field("Inputs")).to_have_value('{"x":[[7,5,3,1]]}')

    files = [part({"request": {"inputs": {"x": b64(pictures.plain("blue"))}}})]
    files.append(pictures.labels_file())
    build = service.deploy(pictures.colour_classifier(), image="imagenet", files=files)
    console.visit(f"models/{build['model']}/try")
    expect(console.page.get_by_alt_text("example-1")).to_be_visible()
    console.button("Send").click()
    expect(console.page.get_by_text("blue").first).to_be_visible()

    build = service.deploy(
        text.encoder(), task="embed", files=[text.tokenizer_part(), embeddings()]
    )
    console.visit(f"models/{build['model']}/try")
    expect(console.field("Texts")).to_have_value("\n".join(TEXTS))
