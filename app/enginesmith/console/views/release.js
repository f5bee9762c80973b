// One build beside the live one: how they compare, and the steps that give it the requests.

import { action } from "../actions.js";
import { call, get, path } from "../api.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { live } from "../live.js";
import { badge, callout, heading, link, loading } from "../widgets.js";
import { comparisonCards } from "./comparison.js";
import { servingOf } from "./model.js";
import { countsCard, isTrialOf, trialForm, trialNotices } from "./trials.js";

const NAMED_CHANGES = 3;

export function releaseView(signal, id) {
  let build, steps;
  // By the live build that each is with.
  const comparisons = {};
  async function load() {
    build ??= await get(path`builds/${id}`, signal);
    const url = path`models/${build.model}`;
    const [model, usage] = await Promise.all([get(url, signal), get(`${url}/usage`, signal)]);
    return { model, counts: usage.current_trials };
  }
  return live(signal, load, ({ model, counts }) => {
    const isLive = servingOf(model)?.id === id;
    const comparison = !isLive && model.live_version && (comparisons[servingOf(model)?.id] ??= compare(signal, build));
    return [
      heading(`Release ${model.name} v${build.version}`, {
        trail: [link("#/models", "Models"), " / ", link(path`#/models/${model.name}`, model.name), " / ",
          link(path`#/builds/${id}`, `Build ${format.shortId(id)}`)],
        beside: isLive && badge("live", "accent"),
        actions: !isLive && promoteButton(model, build, { kind: "primary", comparison }),
      }),
      trialNotices(model),
      !isLive && model.live_version && (steps ??= trialForm(build)),
      countsCard(counts, model, build),
      comparison?.element,
    ];
  });
}

export function compareLink(model, build) {
  const differs = build.engine && model.live_version && build.id !== servingOf(model)?.id;
  return differs && h("a.button", { href: path`#/builds/${build.id}/release` }, "Compare");
}

export function promoteButton(model, build, { kind, comparison } = {}) {
  const { version, id } = build;
  const promote = () => call("POST", path`models/${model.name}/versions/${version}/promote`, { build: id });
  return action("Promote", () => promote().then(() => `Version ${version} is live.`), {
    kind, label: `Promote build ${format.shortId(id)}`, ask: () => goLiveQuestion(model, build, comparison?.report),
  });
}

/** Gives the title and text that confirm a new live build, with what is known against it. */
export function goLiveQuestion(model, build, report) {
  const [present, failed] = [servingOf(model), model.failed_canary];
  const sentences = [
    `Build ${format.shortId(build.id)} takes the requests`
      + (present ? ` from build ${format.shortId(present.id)} of version ${present.version}.` : "."),
    report ? breakingChanges(report) : build.findings.find(({ code }) => code === "interface_changed")?.message,
    isTrialOf(failed, model, build) && `It has failed as a canary. ${failed.reason}`,
  ];
  return [`Make version ${build.version} of ${model.name} live?`, sentences.filter(Boolean).join(" ")];
}

function breakingChanges({ compatible, changes }) {
  const told = changes.filter(({ breaking }) => breaking).slice(0, NAMED_CHANGES).map(({ message }) => message);
  return !compatible && `It is not compatible. ${told.join(" ")} Its clients will have to change.`;
}

/** Starts a comparison with the live build. Its `report` is set once that has come. */
function compare(signal, { model, id }) {
  const comparison = { element: h("div.stack") };
  async function run() {
    fill(comparison.element, loading("Comparing it with the live version…"));
    try {
      comparison.report = await call("POST", path`models/${model}/compare`, { build: id }, signal);
      fill(comparison.element, comparisonCards(comparison.report));
    } catch (error) {
      fill(comparison.element, callout("bad", "They could not be compared", h("div.row", error.message,
        h("div.actions", h("button", { type: "button", onclick: run }, "Compare again")))));
    }
  }
  run();
  return comparison;
}
