// The list of models.

import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, empty, heading, modelLink, table } from "../widgets.js";
import { servingOf, stateOf } from "./model.js";
import { pagedList } from "./pages.js";

export function modelsView(signal) {
  const upload = (text) => h("a.button.primary.admin", { href: "#/upload" }, text);
  const none = () => empty("No models yet",
    "Drop an ONNX file on this page. The service checks it, builds an engine, verifies the engine and serves it.",
    upload("Upload your first model"));
  const columns = ["Model", "State", "Live version", "Runtime", "Profiles", "Last build"];
  return [
    heading("Models", { actions: upload("Upload a model") }),
    pagedList(signal, "models", (models) => (models.length ? table(columns, models.map(row)) : none())),
  ];
}

function row(model) {
  const newest = model.builds[0];
  const build = servingOf(model) ?? newest;
  const isNews = !["succeeded", stateOf(model)].includes(newest?.state);
  return [
    modelLink(model.name),
    badge(stateOf(model)),
    model.live_version ? h("span.row", `v${model.live_version}`, model.pinned && badge("pinned")) : "–",
    build ? format.runtime(build) : "–",
    Object.keys(build?.profiles ?? {}).join(", ") || "–",
    newest ? h("span.row", format.moment(newest.created_at), isNews && badge(newest.state)) : "–",
  ];
}
