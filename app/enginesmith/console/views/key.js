// Asks for a key.

import { setKey } from "../api.js";
import { h } from "../dom.js";
import { field } from "../forms/fields.js";
import { callout } from "../widgets.js";

export function keyView(signal, wasRefused, enter) {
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
    wasRefused && callout("bad", "That key was not accepted", "Use a named key, or one from ENGINESMITH_ADMIN_KEYS or ENGINESMITH_INFER_KEYS."),
    field("Key", key, "It is kept in this tab until you close it."),
    h("button.primary", "Sign in"));
}
