// Takes a model file, shows what is in it, and uploads it with the options of its build.

import { announce } from "../actions.js";
import { path, upload } from "../api.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { extras } from "../forms/extras.js";
import { field, NAME_PATTERN, NAME_RULE } from "../forms/fields.js";
import { buildOptions } from "../forms/options.js";
import { readOutline } from "../onnx/outline.js";
import { badge, callout, card, heading, link, loading, meter } from "../widgets.js";
import { findingList } from "./findings.js";
import { tensorTable } from "./signature.js";

export function uploadView(signal, name) {
  const body = h("div.stack");
  const picker = filePicker("Model file", take);
  const prompt = h("div", h("strong", "Drop an ONNX model here"),
    h("p.muted", "Add its external weight files, if it has any. Nothing is sent until you start the build."),
    h("span.button", "Choose files"));
  const zone = h("label.drop", picker, prompt);
  let model, form;

  async function take(files) {
    const next = files.find((file) => /\.onnx$/i.test(file.name)) ?? (form?.needs(files) ? null : files[0]);
    if (next) {
      [model, form] = [next, null];
      zone.classList.add("filled");
      fill(prompt, h("strong", next.name), h("p.muted", `${format.bytes(next.size)} · Drop or choose another to replace it`));
      fill(body, loading("Reading the model…"));
      const outline = await readOutline(next).catch(() => null);
      if (model !== next) return;
      form = uploadForm(signal, next, outline, name);
      fill(body, form.element);
    }
    form.addWeights(files);
  }

  addEventListener("files", (event) => take(event.detail), { signal });
  return [heading(name ? `New version of ${name}` : "Upload a model", { trail: link("#/models", "Models") }), zone, body];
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

function uploadForm(signal, model, outline, givenName) {
  const name = h("input", { value: givenName, placeholder: "From the file's name", pattern: NAME_PATTERN, title: NAME_RULE });
  const weights = weightFiles(outline?.externalFiles ?? []);
  const [options, more] = [buildOptions(outline?.inputs ?? []), extras()];
  const [status, submit] = [h("div.slot"), h("button.primary", "Upload and build")];

  async function start(event) {
    event.preventDefault();
    if (submit.ariaDisabled) return;
    if (weights.missing().length) {
      return fill(status, callout("bad", "Weight files are missing", `Add ${weights.missing().join(", ")}.`));
    }
    const form = new FormData();
    const fields = { name: name.value.trim(), ...options.values(), ...more.values(), file: model };
    for (const [key, value] of Object.entries(fields)) if (value) form.append(key, value);
    for (const [fileName, file] of weights.given) form.append("data", file, fileName);
    submit.ariaDisabled = "true";
    await sendForm(signal, form, status);
    submit.ariaDisabled = null;
  }

  const contents = outline
    ? card("Inputs and outputs", { note: `${format.plural(outline.nodes, "node")}, read in your browser.` }, tensorTable(outline))
    : callout("warning", "This does not look like an ONNX model", "Upload it all the same, and the service will say what it is and what to do.");
  return {
    element: h("form.stack", { onsubmit: start },
      contents, weights.element,
      h("div.card", h("div.columns", field("Model name", name, "An existing name gets a new version."))),
      options.elements, more.element, status, h("div", submit)),
    addWeights: weights.add,
    needs: weights.needs,
  };
}

function weightFiles(names) {
  const [given, list] = [new Map(), h("ul.files")];
  // macOS stores accents apart from their letters.
  const nameOf = (file) => names.find((name) => name.normalize() === file.name.normalize());
  function add(files) {
    for (const file of files.filter(nameOf)) given.set(nameOf(file), file);
    fill(list, names.map((name) => h("li.row", h("code", name),
      given.has(name) ? badge(format.bytes(given.get(name).size), "good") : badge("missing", "warning"))));
  }
  return {
    element: names.length > 0 && card("Weight files", {
      note: "The model keeps its weights in these files.",
      actions: h("label.button", filePicker("Add weight files", add), "Add weight files"),
    }, list),
    given, add,
    needs: (files) => files.some(nameOf),
    missing: () => names.filter((name) => !given.has(name)),
  };
}

async function sendForm(signal, form, status) {
  const stopping = new AbortController();
  const [text, bar] = [h("strong", "Uploading…"), meter("Upload progress", 0)];
  const stop = h("button", { type: "button", onclick: () => stopping.abort() }, "Stop");
  fill(status, h("div.card.progress", h("div.row", text, h("div.actions", stop)), bar));
  function report(sent, total) {
    text.textContent = sent < total ? `Uploading: ${format.bytes(sent)} of ${format.bytes(total)}` : "Checking the upload…";
    bar.value = sent / total;
  }
  addEventListener("beforeunload", (event) => event.preventDefault(), { signal: stopping.signal });
  try {
    const { build } = await upload("models", form, report, stopping.signal);
    if (signal.aborted) announce(`Uploaded ${build.model}. Its build is queued.`);
    else location.hash = path`#/builds/${build.id}`;
  } catch (error) {
    if (error.name === "AbortError") fill(status, callout("warning", "The upload was stopped"));
    else if (signal.aborted) announce(error.message, "bad");
    else fill(status, callout("bad", "The upload was refused", error.findings.length ? findingList(error.findings) : error.message));
  }
  stopping.abort();
}
