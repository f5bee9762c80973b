// A model's latest slow and failed requests, with where each one's time went.

import { get, path } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { live } from "../live.js";
import { badge, card, table } from "../widgets.js";

const LISTED_AT_ONCE = 10;
const COLUMNS = ["When", "Outcome", "Took", "From", "Request"];

const milliseconds = (value) => format.seconds(value / 1000);
const unbroken = (words) => words.replaceAll(" ", "\u00a0");
const listing = (requests) => h("div.recent", table(COLUMNS, requests.map(row)));

export function recentPanel(signal, name) {
  return live(signal, () => get(path`models/${name}/requests`, signal), ({ slow_ms: slow, items }) => {
    const [newest, older] = [items.slice(0, LISTED_AT_ONCE), items.slice(LISTED_AT_ONCE)];
    const note = `The latest on this host. Slow is ${milliseconds(slow)} or more.`;
    return card("Slow and failed requests", { note },
      items.length ? listing(newest) : h("p.muted", "There have been none."),
      older.length > 0 && h("details", h("summary", "Older ones"), listing(older)));
  });
}

function row({ time, id, version, route, status, code, key, client, ms, stages, trace_id: trace }) {
  const longest = Object.entries(stages).sort(([, a], [, b]) => b - a);
  return [
    format.instant(time),
    [code ? badge(`${status} ${code}`, "bad") : badge("slow", "warning"), h("p.muted", `Version ${version}`)],
    [milliseconds(ms), h("p.muted", longest.map(([stage, spent]) => unbroken(`${stage} ${milliseconds(spent)}`)).join(", "))],
    [key && h("p", key), h("p.muted", client)],
    [h("code", id), h("p.muted", route), trace && h("p.muted", "Trace ", h("code", trace))],
  ];
}
