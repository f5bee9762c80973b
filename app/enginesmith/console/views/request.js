// Sends a request to a model, and shows the same request for curl.

import { copyButton } from "../actions.js";
import { send } from "../api.js";
import { fill, h } from "../dom.js";
import { field, segments, select } from "../forms/fields.js";
import { fileInputs, jsonInputs } from "../forms/inputs.js";
import { callout, card, empty, loading } from "../widgets.js";
import { answerOf } from "./answer.js";
import { modelPage, servingOf } from "./model.js";

const WAYS = [["json", "JSON"], ["files", "Files"]];

export function requestView(signal, name) {
  const servable = (model) => model.versions.filter(({ serving }) => serving.state !== "unavailable");
  return modelPage(signal, name, "/try", (model) => {
    const builds = servable(model).map((version) => servingOf(model, version)).filter(Boolean).reverse();
    if (builds.length) return requestPanel(signal, builds, servingOf(model));
    return h("div.card", empty("Nothing to ask yet", "No version of this model can run on this host. The overview says why."));
  }, (model) => [servingOf(model)?.id, servable(model).map(({ serving }) => serving.build)]);
}

function requestPanel(signal, builds, liveBuild) {
  const [panel, answer] = [h("div.stack"), h("div.stack", { "aria-live": "polite" }, h("p.muted", "Send a request to see its answer."))];
  const choices = builds.map(({ version }) => [version, version === liveBuild?.version ? `${version} (live)` : version]);
  const version = select(choices, liveBuild?.version, { onchange: () => (draw(), version.focus()) });
  function draw() {
    const build = builds[version.selectedIndex];
    fill(panel, requestForm(signal, build, build === liveBuild, field("Version", version), answer));
  }
  draw();
  return h("div.pair", panel, card("Answer", {}, answer));
}

function requestForm(signal, build, isLive, versionField, answer) {
  const hasPictures = Object.keys(build.images ?? {}).length > 0;
  const hasLabels = Object.keys(build.labels ?? {}).length > 0;
  const profileNames = Object.keys(build.profiles);
  const profile = select([["", "Best fit"], ...profileNames.map((name) => [name, name])], "", { onchange: changeProfile });
  const topK = h("input", { type: "number", min: 1, value: hasLabels && 5, placeholder: "All values" });
  const options = () => ({
    model: build.model,
    version: isLive ? undefined : build.version,
    profile: profile.value || undefined,
    top_k: topK.valueAsNumber || undefined,
  });
  const [slot, command, saving] = [h("div"), h("pre.command", { tabindex: 0, role: "group", "aria-label": "curl command" }), h("div.slot")];
  const offered = hasPictures ? WAYS.toReversed() : WAYS;
  const ways = { files: fileInputs(build, options) };
  let way = offered[0][0];

  function changeProfile() {
    ways.json = jsonInputs(build, build.profiles[profile.value || profileNames[0]], options);
    choose(way);
  }

  function choose(chosen) {
    way = chosen;
    fill(slot, ways[way].element);
    showCommand();
  }

  function showCommand() {
    command.textContent = ways[way].command();
    fill(saving, ways[way].saveButton());
  }

  let sent = 0;
  async function submit(event) {
    event.preventDefault();
    const number = ++sent;
    fill(answer, loading("Waiting for the answer…"));
    const outcome = await ask(signal, ways[way]).catch((error) => callout("bad", "The request has failed", error.message));
    if (number === sent) fill(answer, outcome);
  }

  const sendOnEnter = (event) => (event.ctrlKey || event.metaKey) && event.key === "Enter" && event.currentTarget.requestSubmit();
  changeProfile();
  return [
    h("form", { onsubmit: submit, oninput: showCommand, onkeydown: sendOnEnter },
      card("Request", { actions: segments("How to give inputs", offered, choose) },
        h("div.columns.tight", versionField, field("Profile", profile), field("Top classes", topK)),
        slot,
        h("div", h("button.primary", "Send")))),
    card("With curl", { actions: [saving, copyButton("Copy the curl command", command)] }, command),
  ];
}

async function ask(signal, inputs) {
  const body = inputs.body();
  const started = performance.now();
  const text = await (await send("infer", { method: "POST", body, signal })).text();
  return answerOf(text, (performance.now() - started) / 1000);
}
