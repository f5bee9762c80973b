// Shows the secrets of new keys above every view, until their owner puts them away.

import { confirmed, copyButton } from "./actions.js";
import { h } from "./dom.js";
import { callout } from "./widgets.js";

const shelf = document.querySelector("#secrets");

addEventListener("beforeunload", (event) => shelf.hasChildNodes() && event.preventDefault());

export function showSecret({ name, key }) {
  const secret = h("code", { "aria-label": "Secret" }, key);
  const done = h("button", { type: "button", "aria-label": `I have saved the secret of ${name}`, onclick: () => notice.remove() }, "I have saved it");
  const notice = callout("info", `Copy the secret of ${name}. It is not shown again.`,
    h("div.row", secret, copyButton(`Copy the secret of ${name}`, secret), done));
  shelf.append(notice);
  notice.scrollIntoView({ block: "nearest" });
}

/** Removes the secrets, after asking. Returns false if they are to stay. */
export async function putSecretsAway() {
  const question = ["Sign out, and remove the secrets from this page?", "A secret that you have not saved cannot be shown again.", "Sign out", "Go back"];
  if (shelf.hasChildNodes() && !(await confirmed(...question))) return false;
  shelf.replaceChildren();
  return true;
}
