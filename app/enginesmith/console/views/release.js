// One build beside the live one: how they compare, and the steps that give it the requests.

import { action } from "../actions.js";
import { call, get, path } from "../api.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { field } from "../forms/fields.js";
import { live } from "../live.js";
import { badge, callout, card, heading, link, loading, table } from "../widgets.js";
import { comparisonCards } from "./comparison.js";
import { servingOf } from "./model.js";

const ROLES = [["canary", "Canary", "answers"], ["shadow", "Shadow", "gets copies of"]];

const percent = (share) => `${format.number(share * 100)}%`;
const named = ({ version, build }) => (build ? `Build ${format.shortId(build)} of version ${version}` : `Version ${version}`);

export function releaseView(signal, id) {
  let build, steps;
  // By the live build that each is with.
  const comparisons = {};
  async function load() {
    build ??= await get(path`builds/${id}`, signal);
    const url = path`models/${build.model}`;
    const [model, usage] = await Promise.all([get(url, signal), get(`${url}/usage`, signal)]);
    return { model, counts: usage.versions.map(({ version, trials, agreement }) => ({ version, trials, agreement })) };
  }
  return live(signal, load, ({ model, counts }) => {
    const isLive = servingOf(model)?.id === id;
    return [
      heading(`Release ${model.name} v${build.version}`, {
        trail: [link("#/models", "Models"), " / ", link(path`#/models/${model.name}`, model.name), " / ",
          link(path`#/builds/${id}`, `Build ${format.shortId(id)}`)],
        beside: isLive && badge("live", "accent"),
        actions: !isLive && promoteButton(build, "primary"),
      }),
      trialNotices(model),
      !isLive && model.live_version && (steps ??= trialForm(build, model)),
      countsCard(counts),
      !isLive && model.live_version && (comparisons[servingOf(model)?.id] ??= compared(signal, build)),
    ];
  });
}

export function compareLink(model, build) {
  const differs = build.engine && model.live_version && build.id !== servingOf(model)?.id;
  return differs && h("a.button", { href: path`#/builds/${build.id}/release` }, "Compare");
}

export function promoteButton({ model, version, id }, kind = "plain") {
  const promote = () => call("POST", path`models/${model}/versions/${version}/promote`, { build: id });
  return action("Promote", () => promote().then(() => `Version ${version} is live.`), { kind, label: `Promote build ${format.shortId(id)}` });
}

/** What is on trial, why the last canary ended, and what this host cannot run. */
export function trialNotices(model) {
  const end = (role) => () => call("PATCH", path`models/${model.name}`, { [role]: null }).then(() => `The ${role} has ended.`);
  const failed = model.failed_canary;
  return [
    ROLES.map(([role, title, verb]) => model[role] && callout("info", title, h("div.row",
      `${named(model[role])} ${verb} ${percent(model[role].share)} of the requests, since ${format.moment(model[role].started_at)}.`,
      h("div.actions.admin", action(`End the ${role}`, end(role)))))),
    failed && callout("bad", "A canary has ended by itself", `${named(failed)}, ${format.moment(failed.ended_at)}. ${failed.reason}`),
    model.warnings.map(({ message, fix }) => callout("warning", message, fix)),
  ];
}

function trialForm({ model: name, version, id }, model) {
  const share = h("input", { type: "number", min: 0.01, max: 100, step: "any", value: 10, required: true });
  const serves = model.versions.some(({ serving }) => serving.build === id);
  const start = (role) => async () => {
    if (!share.reportValidity()) return;
    const trial = { version, build: serves ? null : id, share: share.valueAsNumber / 100 };
    await call("PATCH", path`models/${name}`, { [role]: trial });
    return `The ${role} has started.`;
  };
  return card("Try it on real requests", {
    note: "A canary answers its share, and ends by itself if it fails more often. A shadow gets copies, and its answers are compared with the live ones.",
  },
  h("div.columns", field("Share, %", share, "Of the requests that name no version.")),
  h("div.row", action("Start a shadow", start("shadow")), action("Start a canary", start("canary"))));
}

function countsCard(counts) {
  const rows = counts.flatMap(({ version, trials, agreement }) => Object.entries(trials).map(([role, { answered = 0, dropped = 0, ...failures }]) => [
    `Version ${version}`, role === "control" ? "live, beside a canary" : role, format.count(answered),
    Object.entries(failures).map(([code, count]) => `${format.count(count)} ${code}`).join(", ") || "0",
    role === "shadow" ? format.count(dropped) : "–",
    role === "shadow" && agreement ? `${format.count(agreement.agreed)} of ${format.count(agreement.compared)}` : "–",
  ]));
  return rows.length > 0 && card("Requests on trial", { note: "Since this host started." },
    table(["Version", "Role", "Answered", "Failed", "Dropped", "Agree with live"], rows));
}

function compared(signal, { model, id }) {
  const place = h("div.stack", loading("Comparing it with the live version…"));
  call("POST", path`models/${model}/compare`, { build: id }, signal).then(
    (report) => fill(place, comparisonCards(report)),
    (error) => fill(place, callout("bad", "They could not be compared", error.message)),
  );
  return place;
}
