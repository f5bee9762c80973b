// The texts of a request to a model that has a tokenizer.

import { jsonCommand } from "../curl.js";
import { h } from "../dom.js";
import { field } from "./fields.js";

const QUERY = "Where does the cat sleep?";
const EXAMPLES = ["A cat sleeps on the warm sofa.", "The kitten is napping on the couch.", "Our train was an hour late."];

/** As the ways in inputs.js, but for the route that a client of this task would call. */
export function textInputs(build, options, kept) {
  const { task } = build.text;
  const query = task === "rerank" && (kept.query ??= h("input", { value: QUERY, required: true }));
  const editor = (kept.texts ??= h("textarea", { rows: 6, required: true }, EXAMPLES.join("\n")));
  const texts = () => editor.value.split("\n").map((line) => line.trim()).filter(Boolean);
  const model = () => [options().model, options().version].filter(Boolean).join(":");
  const route = () => ({ embed: "v1/embeddings", rerank: "v1/rerank", classify: `tei/${model()}/predict` })[task];
  const body = () => JSON.stringify({
    embed: { model: model(), input: texts() },
    rerank: { model: model(), query: query.value, documents: texts() },
    classify: { inputs: texts().map((text) => [text]) },
  }[task]);
  return {
    element: h("div.stack",
      query && field("Query", query),
      field(query ? "Documents" : "Texts", editor, `One on each line, cut to ${build.text.max_length} tokens. Ctrl+Enter sends.`)),
    task, texts, route, body,
    command: () => jsonCommand(body(), route()),
    saveButton: () => null,
  };
}
