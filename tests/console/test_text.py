"""A model that takes text, from its upload to similarities and a ranking."""

import numpy as np

from tests.console.browsing import as_file, expect
from tests.support import text
from tests.support.entities import deploy_tagger
from tests.support.service import unique_name

TEXTS = ["a cat", "<b>the dog</b> ran", "a big car"]


def send(console, name, field, answer):
    console.visit(f"models/{name}/try")
    # A field that is wrong but hidden must not stop Send.
    console.switch_to("JSON")
    console.field("Top classes").fill("0")
    console.switch_to("Text")
    console.field(field).fill("\n\n".join(TEXTS))
    console.button("Send").click()
    expect(console.field(answer)).to_contain_text(TEXTS[1])
    rows = console.field(answer).locator("tbody tr").all()
    return [row.locator("td").all_inner_texts() for row in rows]


def test_an_embedder_is_uploaded_and_shows_similarities(console, tmp_path):
    name = unique_name()
    console.visit(f"upload/{name}")
    tokenizer = as_file("tokenizer.json", text.tokenizer_json())
    others = [as_file("tokenizer_config.json", b"{}"), as_file("vocab.txt", b"a\nb")]
    console.field("Model file").set_input_files(
        [*others, as_file("model.onnx", text.encoder()), tokenizer]
    )
    expect(console.page.locator(".notice")).to_contain_text(
        "Added tokenizer.json as the tokenizer. Not used: tokenizer_config.json, vocab.txt."
    )
    console.button("Remove the file: Tokenizer").click()
    expect(console.field("Tokenizer")).to_have_value("")
    expect(console.field("What the model does")).to_have_value("")
    console.field("Tokenizer").set_input_files(tokenizer)
    console.field("Pooling").select_option("cls")
    console.field("Unit vectors").select_option("false")
    console.field("Most tokens").fill("20")
    console.button("Upload and build").click()
    settled = console.ended_build()["text"]
    assert [settled[key] for key in ("pooling", "normalize", "max_length")] == ["cls", False, 20]
    console.link("Rebuild").click()
    expect(console.field("Pooling")).to_have_value("cls")

    vectors = np.array([text.states(text.encoding(one).ids)[0] for one in TEXTS])
    shown = [
        [float(cell) for cell in row[2:]] for row in send(console, name, "Texts", "Similarity")
    ]
    np.testing.assert_allclose(shown, text.unit(vectors) @ text.unit(vectors).T, atol=1e-3)
    answer = console.run_curl(tmp_path)["data"]
    np.testing.assert_allclose([one["embedding"] for one in answer], vectors, atol=1e-5)

    console.field("Texts").fill("\n".join(TEXTS * 2))
    console.button("Send").click()
    expect(console.field("Similarity")).to_contain_text("To 5")
    assert console.shows_whole_tables()

    console.expected_errors.append("status of 4")
    console.field("Texts").fill(" ")
    with console.page.expect_response("**/v1/embeddings") as refused:
        console.button("Send").click()
    expect(console.card("Answer")).to_contain_text(refused.value.json()["error"]["message"])
    console.button("Use the example").click()
    assert console.field("Texts").input_value().startswith("A cat sleeps")
    expect(console.field("curl command")).to_contain_text("A cat sleeps")


def test_a_reranker_shows_its_ranking(console, service):
    name = service.deploy(text.encoder(1), files=[text.tokenizer_part()], task="rerank")["model"]
    rows = send(console, name, "Documents", "Ranking")
    scores = text.logits([(console.field("Query").input_value(), one) for one in TEXTS], 1)[:, 0]
    assert [row[1] for row in rows] == [TEXTS[index] for index in np.argsort(-scores)]


def test_a_prompt_is_chosen(console, service, tmp_path):
    fields = {"task": "embed", "prompts": '{"query": "good "}'}
    name = service.deploy(text.encoder(), files=[text.tokenizer_part()], **fields)["model"]
    send(console, name, "Texts", "Similarity")
    console.field("Prompt").select_option("query")
    vectors = [one["embedding"] for one in console.run_curl(tmp_path)["data"]]
    right = text.unit(text.means([f"good {one}" for one in TEXTS]))
    np.testing.assert_allclose(vectors, right, atol=1e-5)


def test_entities_are_shown(console, service):
    console.visit(f"models/{deploy_tagger(service)}/try")
    console.field("Texts").fill("a big dog")
    console.button("Send").click()
    expect(console.field("Entities")).to_contain_text("big dog")
    expect(console.field("Entities")).to_contain_text("PET")
