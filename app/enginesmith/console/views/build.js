// One build: its progress, outcome, findings and log.

import { action } from "../actions.js";
import { download, get, path } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { live } from "../live.js";
import { badge, callout, card, facts, heading, link, meter } from "../widgets.js";
import { cancelButton, took } from "./builds.js";
import { findingList, verificationCard } from "./findings.js";
import { logCard } from "./log.js";
import { compareLink } from "./release.js";
import { askable, tryLink } from "./request.js";
import { hasTensors, profileTable, tensorTable, usesCard } from "./signature.js";
import { precisionCard, precisionName, speedCards } from "./speed.js";

const PHASES = {
  queued: "Waiting for a worker",
  check: "Checking the model",
  repair: "Repairing the graph",
  precision: "Lowering the precision",
  compile: "Compiling",
  verify: "Verifying the engine",
  reduce: "Finding the nodes at fault",
  store: "Storing the engine",
};

export function buildView(signal, id) {
  let log;
  async function load() {
    const build = await get(path`builds/${id}`, signal);
    return [build, await get(path`models/${build.model}`, signal)];
  }
  return live(signal, load, ([build, model]) => [
    buildHeading(build, model),
    h("div.card", !build.finished_at && progress(build), summary(build)),
    build.error && !build.findings.some(({ severity }) => severity === "error") && callout("bad", "The build has failed", build.error),
    build.findings.length > 0 && card("Findings", {}, findingList(build.findings, build)),
    build.verification && verificationCard(build),
    build.speed?.timings.length > 0 && speedCards(build),
    build.precisions && precisionCard(build.precisions),
    build.pipeline
      ? [hasTensors(build) && card("Inputs and outputs", {}, tensorTable(build)), usesCard(build.pipeline)]
      : build.inputs.length > 0 && card("Inputs, outputs and profiles", {}, tensorTable(build), profileTable(build.profiles)),
    (log ??= logCard(signal, id)).of(build),
  ], 1000);
}

function buildHeading(build, model) {
  const address = path`#/models/${build.model}`;
  const { staged } = model.versions.find(({ version }) => version === build.version) ?? {};
  // ONNX Runtime's engine is an ONNX file too.
  const rename = build.backend === "onnxruntime" && ((name) => name.replace(/\.\w+$/, "-engine$&"));
  return heading(`${build.model} v${build.version}`, {
    trail: [link("#/models", "Models"), " / ", link(address, build.model), ` / Build ${format.shortId(build.id)}`],
    beside: [badge(build.state), (build.staged || staged) && badge("staged")],
    actions: [
      cancelButton(build),
      build.engine && action(build.pipeline ? "Download its files" : "Download engine", () => download(path`builds/${build.id}/engine`, rename)),
      build.engine && !build.pipeline && action("Download ONNX", () => download(path`builds/${build.id}/onnx`)),
      build.reproducer && action("Download reproducer", () => download(path`builds/${build.id}/reproducer`)),
      build.finished_at && h("a.button", { href: path`#/builds/${build.id}/again` }, "Rebuild"),
      compareLink(model, build),
      askable(model).some(({ id }) => id === build.id) && tryLink(build),
    ],
  });
}

function progress({ progress: { phase, fraction }, waiting_for: waiting }) {
  return h("div.progress",
    h("div.row",
      h("strong", waiting ? `Waiting for ${waiting}` : (PHASES[phase] ?? phase)),
      fraction > 0 && h("span.muted", `${Math.round(fraction * 100)}% of this step`)),
    meter("Build progress", fraction || null));
}

function summary(build) {
  return facts([
    ["Runtime", format.runtime(build)],
    ["GPU", build.runtime?.gpu_model],
    ["Compute capability", build.runtime?.device],
    ["Precision", build.backend !== "python" && precisionName(build.precision ?? build.options.precision)],
    ["Batching", build.engine && !build.pipeline && (build.batching ? "On" : "Off")],
    ["Engine size", build.engine && format.bytes(build.engine.bytes)],
    ["Memory when loaded", build.speed?.memory_bytes && format.bytes(build.speed.memory_bytes)],
    ["Queued", format.moment(build.created_at)],
    ["Took", took(build)],
  ]);
}
