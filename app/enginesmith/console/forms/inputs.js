// The two ways to give a request its inputs: as JSON, and as files.
// Each has `body()`, what to send, and `command()`, the same for curl.

import { action } from "../actions.js";
import { save } from "../api.js";
import { formCommand, jsonCommand } from "../curl.js";
import { fill, h } from "../dom.js";
import { exampleSize, exampleText } from "../example.js";
import * as format from "../format.js";
import { field, setFiles } from "./fields.js";

const EDITABLE_VALUES = 4096;
const MOST_VALUES = 2 ** 23;
// Linux refuses an argument of more than 128 KiB.
const COMMAND_CHARACTERS = 32_000;

export function jsonInputs(build, profile, options, kept) {
  // The upload's example need not fit a profile that the user has chosen.
  const uploaded = !kept.profile && build.example?.json.length <= COMMAND_CHARACTERS && build.example.json;
  const size = uploaded ? 0 : exampleSize(build.inputs, profile);
  const example = () => uploaded || exampleText(build.inputs, profile);
  const origin = uploaded ? "This is the upload's first example." : "The example has made-up values that fit the profile.";
  const optional = build.inputs.filter((input) => input.optional).map(({ name }) => name);
  const mayAdd = optional.length ? ` You may add ${optional.join(", ")}.` : "";
  const element = h("div.stack");
  const reset = h("button", { type: "button", onclick: undoEdits }, "Use the example");
  let editor;

  function draw() {
    const isEditable = size <= EDITABLE_VALUES || kept.json !== undefined;
    editor = isEditable && h("textarea", { rows: 8, spellcheck: "false", oninput: noteEdit }, kept.json ?? example());
    reset.hidden = kept.json === undefined;
    fill(element, editor
      ? [field("Inputs", editor, `${origin}${mayAdd} Ctrl+Enter sends.`), h("div", reset)]
      : h("p.muted", `The example has ${format.count(size)} made-up values, too many to edit here.`));
  }

  function noteEdit() {
    [kept.json, reset.hidden] = [editor.value, false];
  }

  function undoEdits() {
    kept.json = undefined;
    draw();
    element.dispatchEvent(new Event("input", { bubbles: true }));
    if (editor) editor.focus();
  }

  /** The service would count the bytes of a body that the user has not seen. */
  function check() {
    try {
      if (editor) JSON.parse(editor.value.trimEnd().replace(/^\ufeff/, ""));
    } catch (error) {
      throw new Error(`The inputs are not valid JSON: ${error.message}.`);
    }
  }

  // The text goes as typed, since parsing it here would round 64-bit integers.
  function body() {
    if (!editor && size > MOST_VALUES) throw new Error("These inputs are too large for JSON. Send them as files.");
    const inputs = (editor ? editor.value : example()).trim().replace(/\s*\n\s*/g, " ");
    return `${JSON.stringify(options()).slice(0, -1)},"inputs":${inputs}}`;
  }

  const isInline = () => editor && editor.value.length <= COMMAND_CHARACTERS;
  draw();
  return {
    element, body, check,
    command: () => jsonCommand(isInline() ? body() : "@request.json"),
    saveButton: () => !isInline() && action("Save request.json", () => save(new Blob([body()]), "request.json")),
  };
}

export const takesFiles = (build, name) => ["FILE", "FILES"].includes(build.pipeline?.inputs[name].kind);

/** A pipeline's text, or single number, is typed into a field of the form. */
function isTyped(build, { name, datatype }) {
  return Boolean(build.pipeline) && !takesFiles(build, name) && (datatype === "BYTES" || !build.pipeline.inputs[name].shape?.length);
}

/** `kept` holds the chosen files, by input. */
export function fileInputs(build, options, kept) {
  const typed = build.inputs.filter((input) => isTyped(build, input)).map(({ name, datatype, optional }) => {
    const control = h("input", { required: !optional, spellcheck: "false" });
    return { name, control, element: field(name, control, `${optional ? "Optional. " : ""}${datatype === "BYTES" ? "Text" : `${datatype}, as JSON`}.`) };
  });
  const pickers = build.inputs.filter((input) => !isTyped(build, input)).map((input) => {
    const isFile = takesFiles(build, input.name);
    const isPicture = Object.hasOwn(build.images ?? {}, input.name);
    const previews = h("div.previews");
    const multiple = isPicture || build.pipeline?.inputs[input.name].kind === "FILES";
    const control = h("input", { type: "file", required: !input.optional, multiple, accept: !isFile && (isPicture ? "image/*,.npy" : ".npy") });
    control.onchange = () => {
      kept.set(input.name, [...control.files]);
      fill(previews, [...control.files].filter(isImage).map(preview));
    };
    const example = build.example?.pictures.get(input.name) ?? [];
    const reset = example.length > 0 && h("div", h("button", { type: "button", onclick: () => setFiles(control, example) }, "Use the example"));
    setFiles(control, kept.get(input.name) ?? example);
    const file = `An ${input.optional ? "optional " : ""}.npy file: ${input.datatype}, ${format.shape(input.shape, input.dim_names)}.`;
    const hint = isPicture ? "One or more pictures." : isFile ? (multiple ? "One or more files." : "A file.") : file;
    const standIns = input.optional ? [] : [new File([], isPicture ? "picture.jpg" : isFile ? "FILE" : "input.npy")];
    return { name: input.name, isPicture, isFile, control, standIns, element: [field(input.name, control, hint), previews, reset] };
  });

  function body() {
    const form = new FormData();
    for (const [name, value] of Object.entries(options())) if (value !== undefined) form.append(name, value);
    for (const { name, control } of typed) if (control.value) form.append(name, control.value);
    for (const { name, control, standIns } of pickers) {
      for (const file of control.files.length ? control.files : standIns) form.append(name, file);
    }
    return form;
  }

  /** Dropped files. False if they are not a request's. */
  function take(files) {
    const forAny = pickers.find(({ isFile }) => isFile)?.control;
    if (forAny) setFiles(forAny, forAny.multiple ? files : files.slice(0, 1));
    if (forAny || !pickers.length) return Boolean(forAny);
    const [pictures, arrays] = [files.filter(isImage), files.filter(({ name }) => /\.npy$/i.test(name))];
    if (pictures.length) setFiles((pickers.find(({ isPicture }) => isPicture) ?? pickers[0]).control, pictures);
    for (const file of arrays) setFiles((pickers.find(({ name }) => file.name === `${name}.npy`) ?? pickers[0]).control, [file]);
    return pictures.length + arrays.length > 0;
  }

  return {
    element: h("div.stack", [...pickers, ...typed].map(({ element }) => element)),
    body, take,
    pictures: () => [...(pickers.find(({ isPicture }) => isPicture)?.control.files ?? [])].filter(isImage),
    command: () => formCommand(body()),
    saveButton: () => null,
  };
}

const isImage = ({ type, name }) => type.startsWith("image/") || /\.(jpe?g|png|webp|bmp|gif|tiff?)$/i.test(name);

function preview(file) {
  const src = URL.createObjectURL(file);
  return h("img", { src, alt: file.name, onload: () => URL.revokeObjectURL(src), onerror: ({ target }) => target.remove() });
}
