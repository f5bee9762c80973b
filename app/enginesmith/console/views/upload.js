// Takes a model file, shows what is in it, and uploads it with the options of its build.

import { announce } from "../actions.js";
import { call, path, upload } from "../api.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { extras } from "../forms/extras.js";
import { setFiles } from "../forms/fields.js";
import { buildOptions } from "../forms/options.js";
import { isPipeline, pipelineUpload } from "../forms/pipeline.js";
import { versionFields } from "../forms/version.js";
import { readOutline } from "../onnx/outline.js";
import { badge, callout, card, heading, link, meter, reveal } from "../widgets.js";
import { findingList } from "./findings.js";
import { tensorTable } from "./signature.js";

// The field that a file belongs in, by its name. A Hub model's vocab.txt and tokenizer_config.json belong in none.
const PARTS = [
  [/\.npz$/i, "sample"],
  [/examples.*\.json$/i, "examples"],
  [/tokenizer(?!.config).*\.json$/i, "tokenizer"],
  [/(label|class|synset|categor|names).*\.txt$|\.(names|labels)$/i, "labels"],
];

export const isOnnx = (file) => /\.onnx$/i.test(file.name);

export function uploadView(signal, name) {
  const form = uploadForm(signal, name);
  const prompt = h("div", h("strong", "Drop an ONNX model here"),
    h("p.muted", "Add its weight files, labels, examples, sample or tokenizer, if it has any. A Python file becomes a pipeline. Nothing is sent until you start the build."),
    h("span.button", "Choose files"));
  const zone = h("label.drop", filePicker("Model file", take), prompt);
  let hasOnnx = false;

  function setModel(model) {
    hasOnnx = isOnnx(model);
    zone.classList.add("filled");
    fill(prompt, h("strong", model.name), h("p.muted", `${format.bytes(model.size)} · Drop or choose another to replace it`));
    return form.setModel(model);
  }

  /** Beside a pipeline, any file but its examples is data. */
  async function takeForPipeline(files) {
    const { data, examples } = form.pipeline.controls;
    const [code, given] = [files.find(isPipeline), files.find(({ name }) => /examples.*\.json$/i.test(name))];
    const others = files.filter((file) => file !== code && file !== given);
    if (code) await setModel(code);
    if (given) setFiles(examples, [given]);
    setFiles(data, [...[...data.files].filter(({ name }) => !others.some((file) => file.name === name)), ...others]);
  }

  async function take(files) {
    if (!files.some(isOnnx) && (form.hasPipeline() || (!hasOnnx && files.some(isPipeline)))) return takeForPipeline(files);
    const partOf = (file) => PARTS.find(([pattern]) => pattern.test(file.name))?.[1];
    const others = files.filter((file) => !partOf(file) && !form.weights.needs(file) && !/\.txt$/i.test(file.name));
    // The service says what a lone file of another kind is, but it never replaces an ONNX file.
    const model = others.find(isOnnx) ?? (others.length === 1 && !hasOnnx ? others[0] : null);
    if (model) await setModel(model);
    const [unused, placed] = [[], new Map()];
    for (const file of files.filter((file) => file !== model)) {
      if (form.weights.needs(file)) form.weights.add([file]);
      else if (!partOf(file) || placed.has(partOf(file))) unused.push(file.name);
      else placed.set(partOf(file), file);
    }
    for (const [part, file] of placed) setFiles(form.pickers[part], [file]);
    // Their fields lie below the fold, or are hidden until there is a model.
    const notes = [...placed].map(([part, file]) => `Added ${file.name} as the ${part}.`);
    if (unused.length) notes.push(`Not used: ${unused.join(", ")}. Choose each in its own field, if it belongs to this model.`);
    if (notes.length) announce(notes.join(" "), unused.length ? "bad" : "plain");
  }

  addEventListener("files", (event) => (event.preventDefault(), take(event.detail)), { signal });
  return [heading(name ? `New version of ${name}` : "Upload a model", { trail: link("#/models", "Models") }), zone, form.element];
}

function filePicker(label, take) {
  return h("input.unseen", {
    type: "file", multiple: true, "aria-label": label,
    onchange({ target }) {
      if (target.files.length) take([...target.files]);
      target.value = "";
    },
  });
}

/** It outlives the choice of a model, and so does what was typed. */
function uploadForm(signal, givenName) {
  const [version, options, more, weights] = [versionFields(givenName), buildOptions(), extras(), weightFiles()];
  const [contents, status, submit] = [h("div"), h("div.slot"), h("button.primary", "Upload and build")];
  const [pipeline, ofKind] = [pipelineUpload(), h("div.stack", options.elements, more.element)];
  const element = h("form.stack", { onsubmit: start, hidden: true },
    contents, weights.element, version.element, ofKind, status, h("div", submit));
  let model;
  const hasPipeline = () => Boolean(model) && isPipeline(model);

  async function start(event) {
    event.preventDefault();
    if (submit.ariaDisabled) return;
    if (weights.missing().length) {
      return reveal(status, callout("bad", "Weight files are missing", `Add ${weights.missing().join(", ")}.`));
    }
    submit.ariaDisabled = "true";
    if (await version.isMeant()) {
      const form = new FormData();
      const fields = { ...version.values(), ...(hasPipeline() ? pipeline.values() : { ...options.values(), ...more.values() }), file: model };
      for (const [key, value] of Object.entries(fields)) if (value) form.append(key, value);
      for (const [fileName, file] of weights.given) form.append("data", file, fileName);
      if (hasPipeline()) for (const file of pipeline.controls.data.files) form.append("data", file);
      await sendForm(signal, form, status);
    }
    submit.ariaDisabled = null;
  }

  async function setModel(file) {
    model = file;
    const outline = isPipeline(file) ? null : await readOutline(file).catch(() => null);
    if (model !== file) return;
    fill(status);
    fill(contents, outline
      ? card("Inputs and outputs", { note: `${format.plural(outline.nodes, "node")}, read in your browser.` }, tensorTable(outline))
      : !isPipeline(file) && callout("warning", "This does not look like an ONNX model", "Upload it all the same, and the service will say what it is and what to do."));
    fill(ofKind, isPipeline(file) ? pipeline.element : [options.elements, more.element]);
    version.setModel(file);
    weights.ask(outline?.externalFiles ?? []);
    options.setInputs(outline?.inputs ?? []);
    element.hidden = false;
  }

  return { element, weights, pipeline, hasPipeline, setModel, pickers: { ...more.controls, ...options.controls } };
}

function weightFiles() {
  const [given, list, element] = [new Map(), h("ul.files"), h("div.slot")];
  let names = [];
  // macOS stores accents apart from their letters.
  const nameOf = (file) => names.find((name) => name.normalize() === file.name.normalize());
  function add(files) {
    for (const file of files.filter(nameOf)) given.set(nameOf(file), file);
    fill(list, names.map((name) => h("li.row", h("code", name),
      given.has(name) ? badge(format.bytes(given.get(name).size), "good") : badge("missing", "warning"))));
  }
  /** Another model's weights may well have the same names, so none is kept. */
  function ask(wanted) {
    names = wanted;
    given.clear();
    add([]);
    fill(element, names.length > 0 && card("Weight files", {
      note: "The model keeps its weights in these files.",
      actions: h("label.button", filePicker("Add weight files", add), "Add weight files"),
    }, list));
  }
  return { element, given, add, ask, needs: nameOf, missing: () => names.filter((name) => !given.has(name)) };
}

async function sendForm(signal, form, status) {
  const stopping = new AbortController();
  const [text, bar] = [h("strong", "Uploading…"), meter("Upload progress", 0)];
  let [isSent, isUnwanted] = [false, false];
  // Once the service has it all, hanging up would not stop it. Its version is deleted in that case.
  function stop() {
    [isUnwanted, text.textContent] = [true, "Stopping…"];
    if (!isSent) stopping.abort();
  }
  function report(sent, total) {
    [isSent, bar.value] = [sent === total, sent / total];
    if (!isUnwanted) text.textContent = isSent ? "Checking the upload…" : `Uploading: ${format.bytes(sent)} of ${format.bytes(total)}`;
  }
  reveal(status, h("div.card.progress", h("div.row", text, h("div.actions", h("button", { type: "button", onclick: stop }, "Stop"))), bar));
  addEventListener("beforeunload", (event) => event.preventDefault(), { signal: stopping.signal });
  const stopped = () => reveal(status, callout("warning", "The upload was stopped"));
  try {
    const { build, changed } = await upload("models", form, report, stopping.signal);
    if (isUnwanted) {
      const undoing = changed ? call("DELETE", path`models/${build.model}/versions/${build.version}`) : Promise.resolve();
      await undoing.then(stopped, ({ message }) =>
        reveal(status, callout("bad", `Version ${build.version} of ${build.model} was stored, and could not be deleted`, message)));
    } else {
      if (!changed) announce(`Version ${build.version} is the same, so nothing changed.`);
      else if (signal.aborted) announce(`Uploaded ${build.model}. Its build is queued.`);
      if (!signal.aborted) location.hash = path`#/builds/${build.id}`;
    }
  } catch (error) {
    if (error.name === "AbortError") stopped();
    else if (signal.aborted) announce(error.message, "bad");
    else reveal(status, callout("bad", "The upload was refused", error.findings.length ? findingList(error.findings) : error.message));
  }
  stopping.abort();
}
