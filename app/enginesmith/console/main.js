// Starts the console, and shows the view that the address names.

import { forgetKey, get, hasKey } from "./api.js";
import { fill } from "./dom.js";
import { offerThemes } from "./theme.js";
import { buildView } from "./views/build.js";
import { buildsView } from "./views/builds.js";
import { keyView } from "./views/key.js";
import { modelsView } from "./views/models.js";
import { overviewView } from "./views/overview.js";
import { rebuildView } from "./views/rebuild.js";
import { releaseView } from "./views/release.js";
import { requestView } from "./views/request.js";
import { systemView } from "./views/system.js";
import { trafficView } from "./views/traffic.js";
import { uploadView } from "./views/upload.js";
import { failure } from "./widgets.js";

// A view takes a signal that aborts when it is left, then the parts of its address.
const ROUTES = [
  [/^(?:models)?$/, modelsView],
  [/^upload(?:\/([\w.-]+))?$/, uploadView],
  [/^models\/(\w[\w.-]*)$/, overviewView],
  [/^models\/(\w[\w.-]*)\/traffic$/, trafficView],
  [/^models\/(\w[\w.-]*)\/try$/, requestView],
  [/^builds$/, buildsView],
  [/^builds\/([\w-]+)$/, buildView],
  [/^builds\/([\w-]+)\/again$/, rebuildView],
  [/^builds\/([\w-]+)\/release$/, releaseView],
  [/^system$/, systemView],
];

const main = document.querySelector("main");
const signOut = document.querySelector("#sign-out");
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
  const section = address.match(/^(builds|system)/)?.[0] ?? "models";
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  const [pattern, view] = ROUTES.find(([pattern]) => pattern.test(address)) ?? [];
  if (view) show(view, ...address.match(pattern).slice(1));
  else show(() => failure({ status: 404, message: "The console has no page at this address." }));
}

/** /system is closed to infer keys, so its status tells what this browser may do. */
async function enter() {
  const refusal = await get("system").then(() => null, (error) => error);
  if (refusal?.status === 401) return;
  document.body.dataset.role = refusal?.status === 403 && hasKey() ? "infer" : "admin";
  signOut.hidden = !hasKey();
  route();
}

function askForKey(wasRefused) {
  forgetKey();
  document.body.dataset.role = "none";
  signOut.hidden = true;
  show(keyView, wasRefused, enter);
}

/** Files dropped anywhere start an upload, or join the one that is open. */
function takeDrop(event) {
  const files = [...event.dataTransfer.files];
  if (!files.length || event.target.type === "file") return;
  event.preventDefault();
  if (document.body.dataset.role !== "admin") return;
  if (!location.hash.startsWith("#/upload")) {
    history.pushState(null, "", "#/upload");
    route();
  }
  dispatchEvent(new CustomEvent("files", { detail: files }));
}

addEventListener("hashchange", () => {
  main.focus({ preventScroll: true });
  route();
});
addEventListener("unauthorized", () => askForKey(hasKey()));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", takeDrop);
signOut.onclick = () => askForKey(false);
document.querySelector("#skip").onclick = () => main.focus();
offerThemes(document.querySelector("#theme"));
enter();
