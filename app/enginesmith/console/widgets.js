// The parts that every view is made of.

import { path } from "./api.js";
import { fill, h } from "./dom.js";

const TONES = {
  ready: "good", succeeded: "good", passed: "good", repaired: "good",
  running: "busy", loading: "busy", info: "info",
  failed: "bad", error: "bad", warning: "warning",
};

export const badge = (word, tone = TONES[word] ?? "plain") => h(`span.badge.${tone}`, word);
export const link = (href, ...children) => h("a", { href }, children);
export const modelLink = (name, version) => h("p.name", link(path`#/models/${name}`, h("strong", name)), version && ` v${version}`);
export const loading = (text = "Loading…") => h("p.loading", { role: "status" }, text);
export const empty = (title, text, ...more) => h("div.empty", h("h2", title), h("p", text), more);

export function heading(title, { trail, beside, actions } = {}) {
  document.title = `${title} · enginesmith`;
  return h("header.heading",
    h("div", trail && h("p.trail", trail), h("div.row", h("h1", title), beside)),
    h("div.actions", actions));
}

export function card(title, { note, actions } = {}, ...children) {
  return h("section.card", { "aria-label": title },
    h("header", h("div", h("h2", title), note && h("p.muted", note)), actions && h("div.actions", actions)),
    children);
}

export function callout(tone, title, ...children) {
  return h(`div.callout.${tone}`, { role: tone === "bad" ? "alert" : "status" },
    h("strong", title), h("div", children));
}

/** Shows the outcome of a form, and scrolls to it if it lies outside the window. */
export function reveal(slot, ...children) {
  fill(slot, children).scrollIntoView({ block: "nearest" });
}

export function failure(error) {
  const title = { 403: "Not allowed", 404: "Not found" }[error.status] ?? "This could not be loaded";
  return h("div.card", { role: "alert" },
    empty(title, error.message, h("a.button", { href: "#/models" }, "Go to models")));
}

export function table(columns, rows) {
  return h("div.scroll", h("table",
    h("thead", h("tr", columns.map((column) => h("th", { scope: "col" }, column)))),
    h("tbody", rows.map((cells) => h("tr", cells.map((cell, place) => h("td", { "data-column": columns[place] }, cell)))))));
}

/** Pairs of label and value. Those with no value are left out. */
export function facts(pairs, kind = "facts") {
  const known = pairs.filter(([, value]) => value);
  return h(`dl.${kind}`, known.map(([label, value]) => h("div", h("dt", label), h("dd", value))));
}

export function meter(label, fraction) {
  return h("progress", { "aria-label": label, max: 1, value: fraction });
}
