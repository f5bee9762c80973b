// A model's versions and builds, and what the live one takes.

import { action } from "../actions.js";
import { call, path } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, callout, card, link, table } from "../widgets.js";
import { buildState, verdict } from "./builds.js";
import { liveVersion, modelPage, servingOf } from "./model.js";
import { compareLink, goLiveQuestion, promoteButton } from "./release.js";
import { hasTensors, profileTable, tensorTable, usesCard } from "./signature.js";
import { trialNotices } from "./trials.js";

export function overviewView(signal, name) {
  return modelPage(signal, name, "", (model) => {
    const build = servingOf(model) ?? model.builds.find(({ state }) => state === "succeeded");
    const serving = (liveVersion(model) ?? model.versions.at(-1))?.serving;
    const runs = build?.pipeline ? "run side by side" : build?.batching ? "share batches" : "run one at a time";
    const note = build && `Of version ${build.version}. Requests ${runs}.`;
    return [
      serving?.state === "unavailable" && callout("warning", "This model does not answer here", whyNot(model, serving)),
      trialNotices(model),
      versions(model),
      hasTensors(build) && card("Inputs and outputs", { note }, tensorTable(build)),
      build && (build.pipeline ? usesCard(build.pipeline) : card("Profiles", {}, profileTable(build.profiles))),
    ];
  });
}

function whyNot({ builds: [newest] }, serving) {
  if (serving.build || !newest) return serving.reason;
  const words = { failed: "has failed", cancelled: "was cancelled" }[newest.state] ?? "has not finished";
  return [`Its newest build ${words}. `, h("a.admin", { href: path`#/builds/${newest.id}` }, "Open the build")];
}

function change(url, changes, outcome) {
  return () => call("PATCH", url, changes).then(() => outcome);
}

function rollBack({ name }, target) {
  return () => call("POST", path`models/${name}/rollback`, target).then(() => `Version ${target.version} is live.`);
}

/** It names the build that it shows, so a page that is out of date takes no second step. */
function rollbackButton(model) {
  const { id, version } = model.builds.find(({ id }) => id === model.rollback_build) ?? {};
  return id && action("Roll back", rollBack(model, { version, build: id }), {
    ask: [`Roll ${model.name} back?`, `Build ${format.shortId(id)} of version ${version} was live before, and is pinned. Any canary or shadow ends.`],
  });
}

function versions(model) {
  const url = path`models/${model.name}`;
  const [keepText, keepOutcome] = model.keep_loaded
    ? ["Allow unloading", "It may be unloaded when memory is short."]
    : ["Keep loaded", "The live version stays loaded."];
  const replicas = (count) => change(url, { replicas: count }, `Each host loads ${format.plural(count, "replica")}, where there is room.`);
  const copies = model.replicas > 1 ? ` It has ${model.replicas} replicas.` : "";
  return card("Versions", {
    note: (model.pinned
      ? `Pinned to version ${model.live_version}: new uploads do not go live.`
      : "The newest version that loads is live, unless it is staged.") + copies,
    actions: h("div.actions.admin",
      rollbackButton(model),
      model.pinned && action("Follow the newest", change(url, { live_version: null }, "The newest version is live.")),
      action(model.isolated ? "Allow a shared process" : "Isolate", change(url, { isolated: !model.isolated },
        model.isolated ? "It may share a process with small models." : "It gets a process of its own.")),
      model.replicas > 1 && action("Fewer replicas", replicas(model.replicas - 1)),
      action("More replicas", replicas(model.replicas + 1)),
      action(keepText, change(url, { keep_loaded: !model.keep_loaded }, keepOutcome))),
  }, model.versions.toReversed().map((version) => versionBlock(model, version)));
}

function afterDeleting({ live_version: live, live_if_deleted: successor, pinned }) {
  if (successor === null) return "No other version can answer here.";
  if (!pinned) return `Version ${successor} will answer.`;
  if (successor < live) return `The pin moves to version ${successor}, which will answer.`;
  return `No older one can take its pin, so the newer version ${successor} will answer.`;
}

function versionBlock(model, { version, staged, serving, file, tags, builds, active_build: pinnedBuild }) {
  const url = path`models/${model.name}/versions/${version}`;
  const isLive = version === model.live_version;
  const inUse = builds.find(({ id }) => id === serving.build);
  const [verb, goLive, question] = version < model.live_version
    ? ["Roll back", rollBack(model, { version })]
    : ["Make live", change(path`models/${model.name}`, { live_version: version }, `Version ${version} is live.`), inUse && goLiveQuestion(model, inUse)];
  const ask = [
    `Delete version ${version} of ${model.name}?`,
    `${isLive ? `It is the live version. ${afterDeleting(model)} ` : ""}Its upload and engines are removed. This cannot be undone.`,
  ];
  async function remove() {
    await call("DELETE", url);
    if (model.versions.length === 1) location.hash = "#/models";
    return `Deleted version ${version}.`;
  }

  function pinButton(build) {
    const { id, state } = build;
    if (state === "succeeded" && (build.staged || (staged && id === serving.build))) return promoteButton(model, build);
    if (id === pinnedBuild) return action("Unpin", change(url, { active_build: null }, "The newest build serves."));
    if (state !== "succeeded" || id === serving.build) return null;
    return action("Serve this build", change(url, { active_build: id, check: true }, `Build ${format.shortId(id)} serves.`));
  }

  const rows = builds.map((build) => [
    h("span.row",
      link(path`#/builds/${build.id}`, h("code", format.shortId(build.id))),
      builds.length > 1 && build.id === serving.build && badge(pinnedBuild ? "pinned" : "in use"),
      build.staged && badge("staged"),
      build.rolled_back && badge("rolled back")),
    buildState(build), format.runtime(build), verdict(build), format.moment(build.created_at),
    h("div.actions.admin", compareLink(model, build), pinButton(build)),
  ]);
  return h("div.version", { role: "group", "aria-label": `Version ${version}` },
    h("div.row",
      h("h3", `Version ${version}`),
      isLive && badge("live", "accent"),
      staged && badge("staged"),
      ["canary", "shadow"].map((role) => model[role]?.version === version && badge(role, "info")),
      serving.build && badge(serving.state),
      h("span.muted", format.bytes(file.bytes)),
      Object.entries(tags).map(([name, value]) => h("code.muted", `${name}=${value}`)),
      h("div.actions.admin",
        !isLive && !staged && serving.state !== "unavailable" && action(verb, goLive, { label: `${verb}: version ${version}`, ask: question }),
        builds.length > 0 && h("a.button", { href: path`#/builds/${builds[0].id}/again` }, "Rebuild"),
        action("Delete", remove, { kind: "danger", ask, label: `Delete version ${version}` }))),
    table(["Build", "State", "Runtime", "Verification", "Queued", ""], rows));
}
