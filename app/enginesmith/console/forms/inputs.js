// The two ways to give a request its inputs: as JSON, and as files.
// Each has `body()`, what to send, and `command()`, the same for curl.

import { action } from "../actions.js";
import { save } from "../api.js";
import { formCommand, jsonCommand } from "../curl.js";
import { fill, h } from "../dom.js";
import { exampleSize, exampleText } from "../example.js";
import * as format from "../format.js";
import { field } from "./fields.js";

const EDITABLE_VALUES = 4096;
const MOST_VALUES = 2 ** 23;
// Linux refuses an argument of more than 128 KiB.
const COMMAND_CHARACTERS = 32_000;

export function jsonInputs(build, profile, options) {
  const size = exampleSize(build.inputs, profile);
  const example = () => exampleText(build.inputs, profile);
  const optional = build.inputs.filter((input) => input.optional).map(({ name }) => name);
  const mayAdd = optional.length ? ` You may add ${optional.join(", ")}.` : "";
  const editor = size <= EDITABLE_VALUES && h("textarea", { rows: 8, spellcheck: "false" }, example());

  // The text goes as typed, since parsing it here would round 64-bit integers.
  function body() {
    if (size > MOST_VALUES) throw new Error("These inputs are too large for JSON. Send them as files.");
    const inputs = (editor ? editor.value : example()).trim().replace(/\s*\n\s*/g, " ");
    return `${JSON.stringify(options()).slice(0, -1)},"inputs":${inputs}}`;
  }

  const isInline = () => editor && editor.value.length <= COMMAND_CHARACTERS;
  return {
    element: h("div.stack",
      editor
        ? field("Inputs", editor, `Made-up values that fit the profile.${mayAdd} Ctrl+Enter sends.`)
        : h("p.muted", `The example has ${format.count(size)} made-up values, too many to edit here.`)),
    body,
    command: () => jsonCommand(isInline() ? body() : "@request.json"),
    saveButton: () => !isInline() && action("Save request.json", () => save(new Blob([body()]), "request.json")),
  };
}

export function fileInputs(build, options) {
  const pickers = build.inputs.map((input) => {
    const isPicture = Object.hasOwn(build.images ?? {}, input.name);
    const previews = h("div.previews");
    const control = h("input", { type: "file", required: !input.optional, multiple: isPicture, accept: isPicture ? "image/*,.npy" : ".npy" });
    control.onchange = () => fill(previews, [...control.files].filter(({ type }) => type.startsWith("image/")).map(preview));
    const file = `An ${input.optional ? "optional " : ""}.npy file: ${input.datatype}, ${format.shape(input.shape, input.dim_names)}.`;
    const hint = isPicture ? "One or more pictures." : file;
    const standIns = input.optional ? [] : [new File([], isPicture ? "picture.jpg" : "input.npy")];
    return { name: input.name, control, standIns, element: [field(input.name, control, hint), previews] };
  });

  function body() {
    const form = new FormData();
    for (const [name, value] of Object.entries(options())) if (value !== undefined) form.append(name, value);
    for (const { name, control, standIns } of pickers) {
      for (const file of control.files.length ? control.files : standIns) form.append(name, file);
    }
    return form;
  }

  return {
    element: h("div.stack", pickers.map(({ element }) => element)),
    body,
    command: () => formCommand(body()),
    saveButton: () => null,
  };
}

function preview(file) {
  const src = URL.createObjectURL(file);
  return h("img", { src, alt: file.name, onload: () => URL.revokeObjectURL(src), onerror: ({ target }) => target.remove() });
}
