// Plots of a model's requests.

import { get, path } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { live } from "../live.js";
import { barPlot } from "../plots/bars.js";
import { legend } from "../plots/frame.js";
import { HISTORY_SECONDS, linePlot } from "../plots/lines.js";
import { between, quantileBound, totals } from "../usage.js";
import { card, empty, facts, table } from "../widgets.js";
import { modelPage, servingOf } from "./model.js";
import { recentPanel } from "./recent.js";
import { shapesPanel } from "./shapes.js";

const MOST_BARS = 32;

export function trafficView(signal, name) {
  let leaving;
  return modelPage(signal, name, "/traffic", (model) => {
    const build = servingOf(model);
    leaving?.abort();
    leaving = new AbortController();
    if (!build) return h("div.card", empty("No traffic yet", "Plots appear once a version of this model serves."));
    const ended = AbortSignal.any([signal, leaving.signal]);
    return usagePanel(ended, name, [recentPanel(ended, name), !build.pipeline && shapesPanel(ended, build)]);
  }, (model) => servingOf(model)?.id ?? null);
}

function usagePanel(signal, name, panels) {
  let [last, points] = [null, []];
  return live(signal, () => get(path`models/${name}/usage`, signal), (reading) => {
    const now = totals(reading);
    const point = last && between(last, now);
    points = point ? [...points, point].filter(({ time }) => now.time - time <= HISTORY_SECONDS) : [];
    last = now;
    const sinceStart = "Since this host started.";
    return [
      headline(now, point),
      h("div.pair",
        overTime("Throughput", "Requests a second.", points, format.number,
          [["first", "answered", "Answered"], ["refused", "failed", "Failed"]]),
        overTime("Latency", "Mean, inside the service.", points, format.seconds,
          [["first", "latency", "Total"], ["second", "compute", "Compute"], ["third", "queue", "Queue"]])),
      panels,
      h("div.pair",
        card("Latency distribution", { note: `Requests that took up to this long. ${sinceStart}` },
          barPlot("Requests by latency", latencyBars(now), "request")),
        card("Batch size", { note: `Engine runs, by their rows. ${sinceStart}` },
          barPlot("Runs by batch size", batchBars(now.runs), "run"))),
      now.failed > 0 && card("Failures", { note: sinceStart },
        table(["Error", "Requests"], now.failures.map(([code, count]) => [h("code", code), format.count(count)]))),
    ];
  });
}

function headline(now, point) {
  const bound = quantileBound(now, 0.99);
  const slowest = bound < Infinity ? `≤ ${format.seconds(bound)}` : `> ${format.seconds(now.bounds.at(-1))}`;
  const known = (text) => (now.requests ? text : "–");
  return facts([
    ["Answered", format.count(now.requests)],
    ["Failed", format.count(now.failed)],
    ["Requests a second", point ? format.number(point.answered) : "–"],
    ["Mean latency", known(format.seconds(now.latency / now.requests))],
    ["99th percentile", known(slowest)],
    ["Mean batch size", known(format.number(now.meanBatch))],
  ], "tiles");
}

function overTime(title, note, points, write, series) {
  const latest = series.map(([, field, words]) => `${words}: ${write(points.at(-1)?.[field] ?? 0)}`);
  return card(title, { note, actions: legend(series.map(([colour, , words]) => [colour, words])) },
    linePlot(`${title}. ${latest.join(", ")}`, points, series, write));
}

function latencyBars({ buckets, bounds, requests }) {
  const bars = buckets.map((count, bucket) => [bucket < bounds.length ? format.seconds(bounds[bucket]) : "longer", count]);
  return requests ? bars.slice(Math.max(buckets.findIndex(Boolean) - 1, 0), buckets.findLastIndex(Boolean) + 2) : [];
}

function batchBars(runs) {
  const largest = Math.max(0, ...runs.map(([size]) => size));
  const step = Math.ceil(largest / MOST_BARS) || 1;
  return Array.from({ length: Math.ceil(largest / step) }, (_, bar) => [
    step === 1 ? `${bar + 1}` : `${bar * step + 1}–${(bar + 1) * step}`,
    runs.reduce((total, [size, count]) => total + (Math.ceil(size / step) === bar + 1 ? count : 0), 0),
  ]);
}
