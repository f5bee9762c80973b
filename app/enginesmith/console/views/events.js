// Who changed what, and when.

import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { field, NAME_PATTERN, NAME_RULE } from "../forms/fields.js";
import { empty, heading, modelLink, table } from "../widgets.js";
import { pagedList } from "./pages.js";

const COLUMNS = ["When", "Key", "Action", "Model", "Details"];
// These say nothing to a reader, or repeat the event's time.
const UNSHOWN = ["idempotency_key", "started_at"];

export function eventsView(signal) {
  const controls = {
    model: h("input", { type: "search", placeholder: "All", pattern: NAME_PATTERN, title: NAME_RULE }),
    key: h("input", { type: "search", placeholder: "All", pattern: String.raw`\s*[\w.:\-]{1,64}\s*`, title: "A key's name, such as team-a or env:1." }),
  };
  const list = h("div");
  let leaving;

  function showList(event) {
    event?.preventDefault();
    leaving?.abort();
    leaving = new AbortController();
    const filters = Object.entries(controls).map(([name, { value }]) => [name, value.trim()]).filter(([, value]) => value);
    const none = () => (filters.length
      ? empty("No such events", "A filter takes a whole name, and letter case counts.")
      : empty("No events yet", "Each change to a model or a key adds one."));
    const render = (events) => (events.length ? table(COLUMNS, events.map(row)) : none());
    fill(list, pagedList(AbortSignal.any([signal, leaving.signal]), "events", render, Object.fromEntries(filters)));
  }

  showList();
  return [
    heading("Events"),
    h("form.row.filters", { onsubmit: showList }, field("Of model", controls.model), field("By key", controls.key), h("button", "Filter")),
    list,
  ];
}

/** Writes details as words: "canary: (version: 2, share: 10%)". */
function inWords(details) {
  const isEmpty = (value) => value !== null && typeof value === "object" && !Object.keys(value).length;
  return Object.entries(details)
    .filter(([name, value]) => !UNSHOWN.includes(name) && !isEmpty(value))
    .map(([name, value]) => `${name.replaceAll("_", " ")}: ${valueInWords(name, value)}`)
    .join(", ");
}

function valueInWords(name, value) {
  if (value === null) return name === "models" ? "all" : "none";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value)) return value.map((one) => valueInWords(name, one)).join(" and ");
  if (name === "tags") return Object.entries(value).map((tag) => tag.join("=")).join(" ");
  if (typeof value === "object") return `(${inWords(value)})`;
  return name === "share" ? format.percent(value) : String(value).replace(/\b[\da-f]{32,}\b/g, format.shortId);
}

function row({ time, key, request_id: request, action, model, version, details }) {
  return [
    format.moment(time),
    key ?? h("span.muted", request ? "No key" : "The service"),
    action.replaceAll("_", " "),
    model ? modelLink(model, version) : "–",
    h("p.prose.muted", inWords(details)),
  ];
}
