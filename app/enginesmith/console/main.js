// Starts the console, and shows the view that the address names.

import { action, announce, dismissErrors } from "./actions.js";
import { forgetKey, get, hasKey } from "./api.js";
import { fill, h } from "./dom.js";
import { putSecretsAway } from "./secrets.js";
import { showSignedIn } from "./session.js";
import { offerThemes } from "./theme.js";
import { buildView } from "./views/build.js";
import { buildsView } from "./views/builds.js";
import { eventsView } from "./views/events.js";
import { keyView } from "./views/key.js";
import { keysView } from "./views/keys.js";
import { modelsView } from "./views/models.js";
import { overviewView } from "./views/overview.js";
import { rebuildView } from "./views/rebuild.js";
import { releaseView } from "./views/release.js";
import { drafts, requestView } from "./views/request.js";
import { systemView } from "./views/system.js";
import { trafficView } from "./views/traffic.js";
import { isOnnx, uploadView } from "./views/upload.js";
import { empty, failure } from "./widgets.js";

// A view takes a signal that aborts when it is left, then the parts of its address.
const ROUTES = [
  [/^(?:models)?$/, modelsView],
  [/^upload(?:\/([\w.-]+))?$/, uploadView],
  [/^models\/(\w[\w.-]*)$/, overviewView],
  [/^models\/(\w[\w.-]*)\/traffic$/, trafficView],
  [/^models\/(\w[\w.-]*)\/try(?:\/([\w-]+))?$/, requestView],
  [/^builds$/, buildsView],
  [/^builds\/([\w-]+)$/, buildView],
  [/^builds\/([\w-]+)\/again$/, rebuildView],
  [/^builds\/([\w-]+)\/release$/, releaseView],
  [/^events$/, eventsView],
  [/^keys$/, keysView],
  [/^system$/, systemView],
];

const main = document.querySelector("main");
let leaving = new AbortController();

function show(view, ...parts) {
  leaving.abort();
  leaving = new AbortController();
  fill(main, view(leaving.signal, ...parts));
  scrollTo(0, 0);
  main.querySelector("[autofocus]")?.focus();
}

function route() {
  if (!["admin", "infer"].includes(document.body.dataset.role)) return;
  const address = location.hash.replace(/^#\/?|\/$/g, "");
  const section = address.match(/^(builds|events|keys|system)/)?.[0] ?? "models";
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  const [pattern, view] = ROUTES.find(([pattern]) => pattern.test(address)) ?? [];
  if (view) show(view, ...address.match(pattern).slice(1));
  else show(() => failure({ status: 404, message: "The console has no page at this address." }));
}

async function enter() {
  const { caller, refusal } = await get("whoami").then((caller) => ({ caller }), (refusal) => ({ refusal }));
  if (refusal?.status === 401) return;
  document.body.dataset.role = caller?.role ?? "none";
  showSignedIn(hasKey() ? (caller?.name ?? "a key") : null);
  if (caller) return route();
  show(() => h("div.card", { role: "alert" }, empty("The console cannot start", refusal.message, action("Try again", enter))));
}

function askForKey(reason) {
  forgetKey();
  drafts.clear();
  document.body.dataset.role = "none";
  showSignedIn(null);
  show(keyView, reason, enter);
}

function explainUnauthorized() {
  if (hasKey()) askForKey(document.body.dataset.role === "none" ? "refused" : "revoked");
  // Other requests that were under way must not wipe the reason, or what is being typed.
  else if (!main.querySelector(".sign-in")) askForKey();
}

/** A view may take dropped files, by cancelling the event. Any others start an upload, but only a model may end a form. */
function takeDrop(event) {
  const files = [...event.dataTransfer.files];
  if (!files.length || event.target.type === "file") return;
  event.preventDefault();
  const isTaken = () => !dispatchEvent(new CustomEvent("files", { detail: files, cancelable: true }));
  if (isTaken() || document.body.dataset.role !== "admin") return;
  if (main.querySelector("form") && !files.some(isOnnx)) {
    return announce(`Not used: ${files.map(({ name }) => name).join(", ")}. This form has no field for it.`, "bad");
  }
  history.pushState(null, "", "#/upload");
  route();
  isTaken();
}

addEventListener("hashchange", () => {
  dismissErrors();
  main.focus({ preventScroll: true });
  route();
});
// The browser cannot point at a field that is folded away.
addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), { capture: true });
addEventListener("unauthorized", explainUnauthorized);
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", takeDrop);
document.querySelector("#sign-out").onclick = async () => (await putSecretsAway()) && askForKey();
document.querySelector("#skip").onclick = () => main.focus();
offerThemes(document.querySelector("#theme"));
enter();
