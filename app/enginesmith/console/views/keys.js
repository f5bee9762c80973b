// Named keys: lists, makes and revokes them.

import { action, announce } from "../actions.js";
import { call, hasKey, makeKey, path } from "../api.js";
import { fill, h } from "../dom.js";
import * as format from "../format.js";
import { field, NAME_PATTERN, NAME_RULE, select } from "../forms/fields.js";
import { showSecret } from "../secrets.js";
import { isSignedInWith, showSignedIn } from "../session.js";
import { badge, callout, card, empty, heading, table } from "../widgets.js";
import { pagedList } from "./pages.js";

const ROLES = [["infer", "Infer: run models and read their metadata"], ["admin", "Admin: also upload, release and delete"]];

export function keysView(signal) {
  const none = () => empty("No named keys", "Those from the environment are not listed here.");
  const form = keyForm(signal);
  function list(keys) {
    // Only a key that may list keys may make them.
    form.hidden = false;
    return keys.length ? table(["Key", "Role", "Models", "Made", ""], keys.map(row)) : none();
  }
  return [heading("Keys"), form, pagedList(signal, "keys", list)];
}

function keyForm(signal) {
  const name = h("input", { required: true, pattern: NAME_PATTERN, title: NAME_RULE });
  const role = select(ROLES, hasKey() ? "infer" : "admin");
  const models = h("input", { placeholder: "All", spellcheck: "false" });
  const [problem, button] = [h("div.slot"), h("button.primary", "Make the key")];
  const open = callout("warning", "This service needs no key yet",
    "Once there is one, clients with no key are refused. The first must be an admin key for all models.");

  async function submit(event) {
    event.preventDefault();
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";
    const patterns = models.value.trim() ? models.value.split(/[\s,]+/).filter(Boolean) : null;
    try {
      const isFirst = !hasKey();
      const made = await makeKey({ name: name.value, role: role.value, models: patterns });
      showSecret(made);
      if (isFirst) showSignedIn(made.name);
      open.remove();
      fill(problem);
      event.target.reset();
      dispatchEvent(new Event("changed"));
    } catch (error) {
      if (signal.aborted) announce(error.message, "bad");
      else fill(problem, callout("bad", "The key was not made", error.message));
    }
    button.ariaDisabled = null;
  }

  return h("form", { onsubmit: submit, hidden: true }, card("New key", {},
    !hasKey() && open,
    h("div.columns",
      field("Name", name, "Events show it."),
      field("Role", role),
      field("Models", models, "Such as team-a-*, shared. It learns nothing of the others.")),
    problem,
    h("div", button)));
}

function row({ name, role, models, created_at: made }) {
  const revoke = () => call("DELETE", path`keys/${name}`).then(() => `Revoked ${name}.`);
  const own = isSignedInWith(name) ? "You are signed in with it, and will be signed out. " : "";
  const ask = [`Revoke ${name}?`, `${own}Its requests will be refused on every host. This cannot be undone.`];
  return [
    h("p.name", h("strong", name)), badge(role), models ? h("p.prose.patterns", h("code", models.join(", "))) : "All", format.moment(made),
    h("div.actions", action("Revoke", revoke, { kind: "danger", ask, label: `Revoke ${name}` })),
  ];
}
