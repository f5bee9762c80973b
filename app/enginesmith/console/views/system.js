// What this host can build and run.

import { get, path } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { live } from "../live.js";
import { badge, callout, card, heading, link, modelLink, table } from "../widgets.js";

export function systemView(signal) {
  return live(signal, () => get("system", signal), (system) => [
    heading("System", { beside: h("span.muted", `enginesmith ${system.version}`) }),
    !system.database_available && callout("bad", "The database does not answer", "Loaded models still serve. Uploads and builds wait for it."),
    system.warnings.map(({ message, fix }) => callout("warning", "A GPU is idle", h("p.prose", message), h("p.prose", fix))),
    section("Runtimes", "None is installed.", ["Runtime", "Builds", "Runs", "Notes"], system.runtimes.map(runtimeRow)),
    section("GPUs", "This host has no NVIDIA GPU that the service can see.", ["Index", "Name", "Compute capability", "Memory", "Driver"],
      system.gpus.map((gpu) => [gpu.index, gpu.name, gpu.compute_capability, format.bytes(gpu.memory_bytes), system.driver_version ?? "–"])),
    section("Loaded engines", "None is loaded. An engine loads with its first request.", ["Model", "Build", "State", "Device", "Memory"],
      system.engines.map(engineRow)),
    section("Build workers", "None is running, so builds wait. Start one with 'enginesmith worker'.", ["Host", "Builds for"],
      system.workers.map(({ host, targets }) => [h("code", host), targets.map((runtime) => format.runtime({ runtime })).join(", ")])),
  ], 5000);
}

function section(title, none, columns, rows) {
  return card(title, {}, rows.length ? table(columns, rows) : h("p.muted", none));
}

function runtimeRow(runtime) {
  const answer = (can) => (can ? badge("yes", "good") : badge("no"));
  const place = runtime.gpu === null ? "On the CPU." : `On GPU ${runtime.gpu}, compute capability ${runtime.device}.`;
  return [
    h("strong", format.runtime({ runtime })), answer(runtime.can_build), answer(runtime.can_run),
    h("p.prose", runtime.reason ?? place),
  ];
}

function engineRow(engine) {
  return [
    modelLink(engine.model, engine.version),
    link(path`#/builds/${engine.build}`, h("code", format.shortId(engine.build))),
    badge(engine.state),
    engine.gpu === null ? "CPU" : `GPU ${engine.gpu}`,
    engine.memory_bytes ? format.bytes(engine.memory_bytes) : "–",
  ];
}
