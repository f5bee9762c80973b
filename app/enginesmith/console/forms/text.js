// The texts of a request to a model that has a tokenizer.

import { jsonCommand } from "../curl.js";
import { h } from "../dom.js";
import { field, select } from "./fields.js";

const QUERY = "Where does the cat sleep?";
const EXAMPLES = ["A cat sleeps on the warm sofa.", "The kitten is napping on the couch.", "Our train was an hour late."];
const WITH_NAMES = ["Maria Okafor left Siemens in Berlin for the United Nations."];

/** Prefers the upload's own texts. Of pairs, the first gives the query. */
function startingTexts(task, uploaded) {
  const rows = uploaded.map((one) => [one].flat()).filter((row) => row.every((one) => typeof one === "string"));
  if (!rows.length) return { query: QUERY, texts: task === "entities" ? WITH_NAMES : EXAMPLES };
  return { query: rows[0][0], texts: rows.map((row) => row.at(-1).replace(/\s*\n\s*/g, " ")) };
}

/** Makes a button that puts the example back. It shows while the controls hold something else. */
function resetButton(controls) {
  const button = h("button", { type: "button", onclick: reset }, "Use the example");
  const showIfEdited = () => (button.hidden = controls.every(({ value, defaultValue }) => value === defaultValue));
  function reset() {
    for (const control of controls) control.value = control.defaultValue;
    controls[0].dispatchEvent(new Event("input", { bubbles: true }));
    controls[0].focus();
  }
  for (const control of controls) control.oninput = showIfEdited;
  showIfEdited();
  return button;
}

/** As the ways in inputs.js, but for the route that a client of this task would call. */
export function textInputs(build, options, kept) {
  const { task, prompts, default_prompt: usual } = build.text;
  const names = Object.keys(prompts);
  const choices = [["", usual ? `The default: ${usual}` : "None"], ...names.map((name) => [name, name])];
  const prompt = names.length > 0 && select(choices, kept.prompt, { onchange: () => (kept.prompt = prompt.value) });
  const start = startingTexts(task, build.example?.texts ?? []);
  const query = task === "rerank" && (kept.query ??= h("input", { required: true }));
  const editor = (kept.texts ??= h("textarea", { rows: 6, required: true }));
  // A default follows the version, and leaves a typed value alone.
  editor.defaultValue = start.texts.join("\n");
  if (query) query.defaultValue = start.query;
  const texts = () => editor.value.split("\n").map((line) => line.trim()).filter(Boolean);
  const model = () => [options().model, options().version].filter(Boolean).join(":");
  const route = () => ({ embed: "v1/embeddings", rerank: "v1/rerank", classify: `tei/${model()}/predict`, entities: "infer" })[task];
  const body = () => JSON.stringify({ ...{
    embed: { model: model(), input: texts() },
    rerank: { model: model(), query: query.value, documents: texts() },
    classify: { inputs: texts().map((text) => [text]) },
    entities: { model: options().model, version: options().version, inputs: { text: texts() } },
  }[task], prompt_name: prompt.value || undefined });
  const cut = task === "entities" ? "" : `, cut to ${build.text.max_length} tokens`;
  return {
    element: h("div.stack",
      query && field("Query", query),
      prompt && field("Prompt", prompt, "It goes before each text."),
      field(query ? "Documents" : "Texts", editor, `One on each line${cut}. Ctrl+Enter sends.`),
      h("div", resetButton([query, editor].filter(Boolean)))),
    task, texts, route, body,
    command: () => jsonCommand(body(), route()),
    saveButton: () => null,
  };
}
