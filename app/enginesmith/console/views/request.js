// Sends a request to a model, and shows the same request for curl.

import { copyButton } from "../actions.js";
import { path, send } from "../api.js";
import { fill, h } from "../dom.js";
import { leastProfile, uploadedExample } from "../example.js";
import { field, segments, select } from "../forms/fields.js";
import { fileInputs, jsonInputs, takesFiles } from "../forms/inputs.js";
import { textInputs } from "../forms/text.js";
import * as format from "../format.js";
import { callout, card, empty, loading, reveal } from "../widgets.js";
import { answerOf } from "./answer.js";
import { modelPage, servingOf } from "./model.js";
import { askWithText } from "./text.js";

const TOP_CLASSES = 5;

// By model, what the user chose and typed. It outlives a visit to another page, and a change of version.
export const drafts = new Map();

/** A staged rebuild shares its version with the build that serves it. */
const addressOf = (build) => (build.staged ? build.id : String(build.version));

export const tryLink = (build) => h("a.button.primary", { href: path`#/models/${build.model}/try/${addressOf(build)}` }, "Try a request");

/** A model that shares no upload with the one last seen is another one, which has taken its name. */
function draftOf({ name, versions }) {
  const uploads = versions.map(({ created_at }) => created_at);
  if (!drafts.get(name)?.uploads.some((upload) => uploads.includes(upload))) drafts.set(name, { files: new Map() });
  return Object.assign(drafts.get(name), { uploads });
}

export function requestView(signal, name, address) {
  let kept;
  addEventListener("files", (event) => kept?.takeFiles?.(event.detail) && event.preventDefault(), { signal });
  return modelPage(signal, name, "/try", (model) => {
    const draft = draftOf(model);
    if (draft !== kept) {
      const answer = h("div.stack", { "aria-live": "polite" }, h("p.muted", "Send a request to see its answer."));
      kept = Object.assign(draft, { address: address ?? draft.lastAddress, answer });
    }
    const builds = askable(model);
    if (builds.length) return requestPanel(signal, model, builds, kept);
    return h("div.card", empty("Nothing to ask yet", "No version of this model can run on this host. The overview says why."));
  }, (model) => [servingOf(model)?.id, askable(model).map((build) => [build.id, build.staged])]);
}

/** The newest version first, each with its staged rebuilds. */
export function askable(model) {
  return model.versions.toReversed().flatMap((version) => [
    version.serving.state !== "unavailable" && servingOf(model, version),
    ...model.builds.filter((build) => build.version === version.version && build.staged && build.state === "succeeded" && build.id !== version.serving.build),
  ]).filter(Boolean);
}

function requestPanel(signal, model, builds, kept) {
  const [panel, liveBuild] = [h("div.stack"), servingOf(model)];
  const note = (build) => (build === liveBuild ? " (live)" : build.staged ? ` (staged build ${format.shortId(build.id)})` : "");
  const choices = builds.map((build) => [addressOf(build), build.version + note(build)]);
  const chosen = builds.find((build) => addressOf(build) === kept.address) ?? liveBuild ?? builds[0];
  const version = select(choices, addressOf(chosen), {
    async onchange() {
      kept.address = version.value;
      await draw();
      version.focus();
    },
  });
  async function draw() {
    const build = builds[version.selectedIndex];
    // Whoever left the page on the live version comes back to the one that is live then.
    kept.lastAddress = build === liveBuild ? undefined : addressOf(build);
    const upload = model.versions.find((one) => one.version === build.version);
    const example = upload.examples && (await uploadedExample(upload, signal));
    if (build !== builds[version.selectedIndex]) return;
    fill(panel, requestForm(signal, { ...build, example }, build === liveBuild, field("Version", version), kept));
  }
  draw();
  return h("div.pair", panel, card("Answer", {}, kept.answer));
}

/** The request's fields beside its inputs, as far as they suit the build. */
function requestOptions(build, kept) {
  const hasLabels = Object.keys(build.labels).length > 0;
  const isStateful = Object.keys(build.options.state).length > 0;
  const input = (name, attributes) => (kept[name] ??= h("input", attributes));
  const topK = input("topK", { type: "number", min: 1, placeholder: "All" });
  // A default follows the build, and leaves a typed value alone.
  topK.defaultValue = hasLabels ? TOP_CLASSES : "";
  const softmax = !build.detector && input("softmax", { type: "checkbox" });
  if (softmax) {
    // The service applies it only to top classes.
    softmax.oninput = () => softmax.checked && (topK.value ||= TOP_CLASSES);
    topK.onchange = () => (softmax.checked &&= Boolean(topK.value));
  }
  const threshold = build.detector && input("threshold", { type: "number", min: 0, max: 1, step: "any", placeholder: 0.25 });
  const sequence = isStateful && input("sequence", { placeholder: "None" });
  const starts = isStateful && input("starts", { type: "checkbox", checked: true });
  const controls = [
    [build.detector ? "Most boxes" : "Top classes", topK], ["Softmax", softmax], ["Least score", threshold],
    ["Sequence", sequence], ["Start it", starts],
  ];
  return {
    fields: controls.filter(([, control]) => control).map(([label, control]) => field(label, control)),
    values: () => ({
      top_k: topK.valueAsNumber || undefined,
      score: topK.value && softmax.checked ? "softmax" : undefined,
      threshold: threshold?.value ? threshold.valueAsNumber : undefined,
      ...(sequence.value && { sequence_id: sequence.value, sequence_start: starts.checked }),
    }),
  };
}

function requestForm(signal, build, isLive, versionField, kept) {
  const profileNames = Object.keys(build.profiles);
  const profile = select([["", "Best fit"], ...profileNames.map((name) => [name, name])], kept.profile, { onchange: changeProfile });
  const more = requestOptions(build, kept);
  const target = isLive ? {} : build.staged ? { build: build.id } : { version: build.version };
  const options = () => ({ model: build.model, ...target, profile: profile.value || undefined, ...more.values() });
  const [slot, switches, saving] = [h("div"), h("div"), h("div.slot")];
  const command = h("pre.command", { tabindex: 0, role: "group", "aria-label": "curl command" });
  const tensorFields = build.pipeline ? more.fields : [field("Profile", profile), ...more.fields];
  // The routes for text cannot name a build.
  const ways = { files: fileInputs(build, options, kept.files), text: build.text && !target.build && textInputs(build, options, kept) };
  const offered = [ways.text && ["text", "Text"], ["json", "JSON"], build.inputs.length > 0 && ["files", "Files"]].filter(Boolean);
  if (Object.keys(build.images).length || build.inputs.some(({ name }) => takesFiles(build, name))) offered.reverse();
  let way = offered.some(([name]) => name === kept.way) ? kept.way : offered[0][0];

  function changeProfile() {
    kept.profile = profile.value;
    ways.json = jsonInputs(build, build.profiles[profile.value || profileNames[0]] ?? leastProfile(build.inputs), options, kept);
    choose(way);
  }

  function choose(chosen) {
    kept.way = way = chosen;
    for (const one of tensorFields) one.hidden = one.querySelector("input, select").disabled = way === "text";
    fill(slot, ways[way].element);
    showCommand();
  }

  function showCommand() {
    command.textContent = ways[way].command();
    fill(saving, ways[way].saveButton());
  }

  const showSwitches = () => fill(switches, segments("How to give inputs", offered, choose, way));
  kept.takeFiles = (files) => ways.files.take(files) && (choose("files"), showSwitches());

  async function submit(event) {
    event.preventDefault();
    const number = (kept.sent = (kept.sent ?? 0) + 1);
    fill(kept.answer, loading("Waiting for the answer…"));
    const asking = (way === "text" ? askWithText : ask)(signal, ways[way]);
    const outcome = await asking.catch((error) => callout("bad", "The request has failed", error.message));
    if (number === kept.sent && !signal.aborted) reveal(kept.answer, outcome);
  }

  const sendOnEnter = (event) => (event.ctrlKey || event.metaKey) && event.key === "Enter" && event.currentTarget.requestSubmit();
  changeProfile();
  return [
    h("form", { onsubmit: submit, oninput: showCommand, onkeydown: sendOnEnter },
      card("Request", { actions: showSwitches() },
        h("div.columns.tight", versionField, tensorFields),
        slot,
        h("div", h("button.primary", "Send")))),
    card("With curl", { actions: [saving, copyButton("Copy the curl command", command)] }, command),
  ];
}

async function ask(signal, inputs) {
  inputs.check?.();
  const [body, pictures] = [inputs.body(), inputs.pictures?.() ?? []];
  const started = performance.now();
  const text = await (await send("infer", { method: "POST", body, signal })).text();
  return answerOf(text, (performance.now() - started) / 1000, pictures);
}
