// Who changed what, and when.

import { h } from "../dom.js";
import * as format from "../format.js";
import { empty, heading, modelLink, table } from "../widgets.js";
import { pagedList } from "./pages.js";

export function eventsView(signal) {
  const columns = ["When", "Key", "Action", "Model", "Details"];
  const none = () => empty("No events yet", "Each change to a model or a key adds one.");
  return [
    heading("Events"),
    pagedList(signal, "events", (events) => (events.length ? table(columns, events.map(row)) : none())),
  ];
}

function row({ time, key, request_id: request, action, model, version, details }) {
  const brief = (value) => (typeof value === "string" ? value : JSON.stringify(value)).replace(/\b[\da-f]{32,}\b/g, format.shortId);
  return [
    format.moment(time),
    key ?? h("span.muted", request ? "No key" : "The service"),
    action.replaceAll("_", " "),
    model ? modelLink(model, version) : "–",
    h("p.prose.muted", Object.entries(details).map(([name, value]) => `${name}: ${brief(value)}`).join(", ")),
  ];
}
