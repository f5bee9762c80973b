// What the three views of a model share: its heading, its tabs, and which build serves.

import { action } from "../actions.js";
import { call, get, path } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { live } from "../live.js";
import { badge, heading, link } from "../widgets.js";

const TABS = [["", "Overview"], ["/traffic", "Traffic"], ["/try", "Try a request"]];

export const liveVersion = (model) => model.versions.find(({ version }) => version === model.live_version);

export function servingOf(model, version = liveVersion(model)) {
  return model.builds.find(({ id }) => id === version?.serving.build);
}

/** With nothing to serve, the newest build tells why. */
export function stateOf(model) {
  const newest = model.builds[0]?.state ?? "succeeded";
  const serving = liveVersion(model)?.serving;
  if (serving?.build) return serving.state;
  if (newest !== "succeeded") return newest;
  return model.versions.some(({ staged, serving }) => staged && serving.state !== "unavailable") ? "staged" : "unavailable";
}

/** `render` is called again only when what `pick` takes from the model has changed. */
export function modelPage(signal, name, tab, render, pick = (model) => model) {
  let picked, content;
  return live(signal, () => get(path`models/${name}`, signal), (model) => {
    const now = JSON.stringify(pick(model));
    if (now !== picked) [picked, content] = [now, render(model)];
    return [modelHeading(model), tabs(name, tab), content];
  });
}

function modelHeading(model) {
  const { name } = model;
  const build = servingOf(model);
  async function remove() {
    await call("DELETE", path`models/${name}`);
    location.hash = "#/models";
    return `Deleted ${name}.`;
  }
  const ask = [`Delete ${name}?`, "All its versions and engines are removed, and requests for it will fail. This cannot be undone."];
  return heading(name, {
    trail: link("#/models", "Models"),
    beside: [badge(stateOf(model)), build && h("span.muted", `v${build.version} · ${format.runtime(build)}`)],
    actions: h("div.actions.admin",
      action("Delete model", remove, { kind: "danger", ask }),
      h("a.button", { href: path`#/upload/${name}` }, "Upload a version")),
  });
}

function tabs(name, current) {
  return h("nav.tabs", { "aria-label": "Views of the model" }, TABS.map(([tab, text]) =>
    h(tab === "/traffic" ? "a.admin" : "a", { href: path`#/models/${name}` + tab, "aria-current": tab === current && "page" }, text)));
}
