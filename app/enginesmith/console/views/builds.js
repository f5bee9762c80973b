// The queue and its history.

import { action } from "../actions.js";
import { call, path } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, empty, heading, link, modelLink, table } from "../widgets.js";
import { pagedList } from "./pages.js";

export function buildsView(signal) {
  const columns = ["Build", "Model", "State", "Runtime", "Verification", "Queued", "Took", ""];
  const none = () => empty("No builds yet", "Each upload queues one.", h("a.button", { href: "#/upload" }, "Upload a model"));
  return [
    heading("Builds"),
    pagedList(signal, "builds", (builds) => (builds.length ? table(columns, builds.map(row)) : none())),
  ];
}

function row(build) {
  return [
    link(path`#/builds/${build.id}`, h("code", format.shortId(build.id))),
    modelLink(build.model, build.version),
    buildState(build), format.runtime(build), verdict(build), format.moment(build.created_at), took(build) ?? "–",
    h("div.actions", cancelButton(build)),
  ];
}

export function buildState({ state, progress, waiting_for: waiting }) {
  const detail = state === "running" ? progress.phase : waiting && "no worker";
  return h("span.row", badge(state), detail && h("span.muted", detail));
}

export function verdict({ verification }) {
  if (!verification) return "–";
  return badge(verification.passed === null ? "not run" : verification.passed ? "passed" : "failed");
}

export function took({ started_at: start, finished_at: end }) {
  return start && end && format.seconds((new Date(end) - new Date(start)) / 1000);
}

export function cancelButton(build) {
  const cancel = () => call("POST", path`builds/${build.id}/cancel`).then(() => "The build is cancelled.");
  const ask = ["Cancel this build?", `Version ${build.version} of ${build.model} stays, and can be built again.`];
  return !build.finished_at && action("Cancel build", cancel, { kind: "danger", ask });
}
