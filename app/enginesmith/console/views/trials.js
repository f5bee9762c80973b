// Canaries and shadows: starts them, tells of them, and counts their requests.

import { action, confirmed } from "../actions.js";
import { call, get, path } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { field } from "../forms/fields.js";
import { callout, card, table } from "../widgets.js";

const ROLES = [["canary", "Canary", "answers"], ["shadow", "Shadow", "gets copies of"]];

const named = ({ version, build }) => (build ? `Build ${format.shortId(build)} of version ${version}` : `Version ${version}`);

/** A trial that names no build follows the one that serves its version. */
export function isTrialOf(trial, model, build) {
  return (trial?.build ?? model.versions.find(({ version }) => version === trial?.version)?.serving.build) === build.id;
}

/** Tells what is on trial, why the last canary ended, and what this host cannot run. */
export function trialNotices(model) {
  const end = (role) => () => call("PATCH", path`models/${model.name}`, { [role]: null }).then(() => `The ${role} has ended.`);
  return [
    ROLES.map(([role, title, verb]) => model[role] && callout("info", title, h("div.row",
      `${named(model[role])} ${verb} ${format.percent(model[role].share)} of the requests, since ${format.moment(model[role].started_at)}.`,
      h("div.actions.admin", action(`End the ${role}`, end(role)))))),
    failedCanaryNotice(model),
    model.warnings.map(({ message, fix }) => callout("warning", message, fix)),
  ];
}

/** It is dismissed in this browser only, so that others still learn of the failure. */
function failedCanaryNotice({ name, failed_canary: failed }) {
  const dismissed = `enginesmith.dismissed-canary.${name}`;
  if (!failed || localStorage.getItem(dismissed) === failed.ended_at) return null;
  function dismiss() {
    localStorage.setItem(dismissed, failed.ended_at);
    notice.remove();
  }
  const notice = callout("bad", "A canary has ended by itself", h("div.row",
    `${named(failed)}, ${format.moment(failed.ended_at)}. ${failed.reason}`,
    h("div.actions", action("Dismiss", dismiss, { label: "Dismiss the ended canary" }))));
  return notice;
}

export function trialForm(build) {
  const url = path`models/${build.model}`;
  const share = h("input", { type: "number", min: 0.01, max: 100, step: "any", value: 10, required: true });
  const start = (role) => async () => {
    if (!share.reportValidity()) return;
    // Someone may have started one since the page last looked.
    const model = await get(url);
    if (!(await mayReplace(model, role, build))) return;
    const serves = model.versions.some(({ serving }) => serving.build === build.id);
    await call("PATCH", url, { [role]: { version: build.version, build: serves ? null : build.id, share: share.valueAsNumber / 100 } });
    return `The ${role} has started.`;
  };
  return card("Try it on real requests", {
    note: "A canary answers its share, and ends by itself if it fails more often. A shadow gets copies, and its answers are compared with the live ones.",
  },
  h("div.columns", field("Share, %", share, "Of the requests that name no version.")),
  h("div.row", action("Start a shadow", start("shadow")), action("Start a canary", start("canary"))));
}

function mayReplace(model, role, build) {
  const present = model[role];
  if (!present || isTrialOf(present, model, build)) return true;
  return confirmed(`Replace the ${role} of ${model.name}?`,
    `${named(present)} has been the ${role} since ${format.moment(present.started_at)}. A model has one at a time, so that trial ends.`, "Replace it");
}

/** Counts the requests of the canary or the shadow that this build is now, with the live version's beside a canary. */
export function countsCard(counts, model, build) {
  const rows = counts
    .filter(({ role }) => isTrialOf(role === "shadow" ? model.shadow : model.canary, model, build))
    .map(({ role, version, agreement, outcomes: { answered = 0, dropped = 0, ...failures } }) => [
      `Version ${version}`, role === "control" ? "live" : role, format.count(answered),
      Object.entries(failures).map(([code, count]) => `${format.count(count)} ${code}`).join(", ") || "0",
      role === "shadow" ? format.count(dropped) : "–",
      agreement ? `${format.count(agreement.agreed)} of ${format.count(agreement.compared)}` : "–",
    ]);
  return rows.length > 0 && card("Requests on trial", { note: "On this host, since the present trial began." },
    table(["Version", "Role", "Answered", "Failed", "Dropped", "Agree with live"], rows));
}
