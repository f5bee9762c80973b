// Asks for a key.

import { setKey } from "../api.js";
import { h } from "../dom.js";
import { field } from "../forms/fields.js";
import { callout } from "../widgets.js";

const REASONS = {
  refused: ["That key was not accepted", "Use a named key, or one from ENGINESMITH_ADMIN_KEYS or ENGINESMITH_INFER_KEYS."],
  revoked: ["Your key no longer works", "It was revoked, or taken out of the service's settings. Sign in with another."],
};

export function keyView(signal, reason, enter) {
  document.title = "Sign in · enginesmith";
  const key = h("input", { type: "password", required: true, autofocus: true, autocomplete: "current-password" });
  function submit(event) {
    event.preventDefault();
    setKey(key.value.trim());
    enter();
  }
  return h("form.card.sign-in", { onsubmit: submit },
    h("h1", "Sign in"),
    h("p.muted", "This service needs a key. An admin key opens everything; an infer key shows the models and sends requests."),
    reason && callout("bad", ...REASONS[reason]),
    field("Key", key, "It is kept in this tab until you close it."),
    h("button.primary", "Sign in"));
}
