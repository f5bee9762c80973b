// What a build has learned: findings, and how the engine compared with the upload.

import { action } from "../actions.js";
import { path } from "../api.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import { badge, card, facts, table } from "../widgets.js";
import { verdict } from "./builds.js";
import { queueAgain } from "./rebuild.js";

const SEVERITIES = ["error", "warning", "info"];

/** With the `build` that has them, a fix that is only an option gets a button. */
export function findingList(findings, build) {
  const rank = ({ severity }) => SEVERITIES.indexOf(severity);
  return h("ul.findings", findings.toSorted((a, b) => rank(a) - rank(b)).map((finding) =>
    h("li",
      h("div.row", badge(finding.severity), finding.repaired && badge("repaired"), h("code.muted", finding.code)),
      facts([
        [finding.severity === "info" && !finding.repaired ? "Note" : "Cause", finding.message],
        ["Place", placeOf(finding)],
        ["Fix", finding.fix && finding.fix_parts.map(spelled)],
      ], "explanation"),
      build?.finished_at && fixButton(finding, build),
      finding.detail && h("details", h("summary", "The runtime's own words"), h("pre", finding.detail)))));
}

/** Spells an option of a fix for the console, where a file goes in a field of the form. */
function spelled(part) {
  if (typeof part === "string") return part;
  const { name, value } = part;
  return value.startsWith("@") ? [h("code", value.slice(1)), ` as the ${name}`] : h("code", `${name}=${value}`);
}

function fixButton({ code, options }, build) {
  if (code === "default_profile") return h("div", h("a.button", { href: path`#/builds/${build.id}/again` }, "Choose other ranges"));
  const changes = Object.entries(options).map(([name, value]) => (name === "profiles" ? "these profiles" : `${name}=${value}`));
  return changes.length > 0 && h("div", action(`Rebuild with ${changes.join(" and ")}`, () => queueAgain(build, options)));
}

function placeOf({ node, op, scope, input }) {
  const parts = [["node", node], ["operator", op], ["in", scope], ["input", input]].filter(([, name]) => name);
  return parts.length > 0 && parts.map(([word, name], place) => [place ? ", " : "", `${word} `, h("code", name)]);
}

export function verificationCard(build) {
  const { passed, reason, tolerance, outputs, examples, end_to_end: isEndToEnd, max_abs_error: largest } = build.verification;
  const note = passed === null ? reason : build.pipeline ? "The pipeline's answers against its examples." : "The engine's answers against those of the upload on ONNX Runtime.";
  const rows = outputs.map((one) => [
    one.profile, h("code", one.output), format.deviation(one.max_abs_error), format.deviation(one.relative_error),
    badge(one.passed ? "passed" : "failed"),
  ]);
  return card("Verification", { note, actions: verdict(build) },
    passed && h("p", isEndToEnd
      ? `Verified end to end, on ${format.plural(examples, "example")}.`
      : build.pipeline ? "It answers its examples, which state no replies." : "Verified as a graph only. Examples with replies would also check how texts and pictures are prepared."),
    passed !== null && reason && h("p", reason),
    passed !== null && facts([["Largest absolute error", !build.pipeline && format.deviation(largest)], ["Tolerance, of the relative error", format.deviation(tolerance)]]),
    rows.length > 0 && table(["Profile", "Output", "Absolute error", "Relative error", "Result"], rows));
}
