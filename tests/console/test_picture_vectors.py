"""The Try view compares the vectors of pictures."""

from tests.console.browsing import as_file, expect
from tests.support.pictures import embedder, plain


def test_pictures_are_compared_by_name(console, service):
    build = service.deploy(embedder("image_embeds"), task="embed", image='{"scale": 1}')
    console.visit(f"models/{build['model']}/try")
    expect(console.button("Send")).to_be_visible()
    console.drop(as_file("a.png", plain((30, 0, 40))), as_file("b.png", plain((50, 0, 0))))
    console.button("Send").click()
    expect(console.field("Similarity").locator("tr").last).to_contain_text("b.png0.6001.000")
