// The shapes that a model was asked for, against its profiles, and the profiles that they suggest.

import { action } from "../actions.js";
import { call, get, path } from "../api.js";
import { freeDimensions } from "../dimensions.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { live } from "../live.js";
import { legend } from "../plots/frame.js";
import { shapePlot } from "../plots/shapes.js";
import { card, link, table } from "../widgets.js";
import { profileTable } from "./signature.js";

const LISTED_SHAPES = 20;
const COLOURS = [["first", "Requests"], ["refused", "Refused"], ["second", "Profile"], ["third", "Suggested"]];

export function shapesPanel(signal, build) {
  // Each reading makes the host save its counts, so these come less often than the others.
  async function load() {
    const [traffic, { builds }] = await Promise.all(["/traffic", ""].map((tail) => get(path`models/${build.model}` + tail, signal)));
    // What was refused before the profiles changed may fit now.
    const shapes = traffic.shapes.map((seen) => ({ ...seen, refused: seen.fits ? 0 : seen.requests }));
    const refused = shapes.reduce((total, seen) => total + seen.refused, 0);
    const running = builds.find(({ version, finished_at: ended }) => version === traffic.version && !ended);
    return { ...traffic, shapes, refused, running: running?.id };
  }
  return live(signal, load, (traffic) => [
    shapesCard(freeDimensions(build.inputs), traffic),
    Object.keys(traffic.suggested_profiles).length > 0 && suggestions(traffic),
  ], 10_000);
}

function shapesCard(dimensions, traffic) {
  const title = "Shapes against profiles";
  if (!traffic.requests) return card(title, {}, h("p.muted", "No shapes have been seen yet."));
  const rows = traffic.shapes.slice(0, LISTED_SHAPES).map(({ inputs, requests, refused }) => [
    Object.entries(inputs).map(([name, shape]) => h("div", h("code", `${name}: ${format.shape(shape)}`))),
    format.count(requests), format.count(refused),
  ]);
  const note = `${format.plural(traffic.requests, "request")}, ${format.count(traffic.refused)} outside the profiles. A dot marks the optimal size.`;
  return card(title, { note, actions: dimensions.length > 0 && legend(COLOURS) },
    dimensions.length
      ? h("div.pair", dimensions.map((one) => h("figure", h("figcaption", h("code", one.label)), shapePlot(one, traffic))))
      : h("p.muted", "All sizes of this model are fixed."),
    h("details", h("summary", "The commonest shapes"), table(["Shapes", "Requests", "Refused"], rows)));
}

function suggestions({ model, version, running, suggested_profiles: profiles }) {
  async function tune() {
    location.hash = path`#/builds/${(await call("POST", path`models/${model}/tune`)).build.id}`;
  }
  return card("Suggested profiles", {
    note: `They fit the traffic. A new build of version ${version} adds them, and keeps the present ones.`,
    actions: running ? link(path`#/builds/${running}`, "A build of this version is under way") : action("Build with these profiles", tune, { kind: "primary" }),
  }, profileTable(profiles));
}
