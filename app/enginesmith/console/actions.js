// Buttons that change something, and how they ask and report.

import { h } from "./dom.js";

// The actions under way, each with its buttons. A refresh draws a button again while it runs.
const running = new Map();

// The first click's work may be done by then, and another button may have taken that place.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest(":is(main, dialog, #secrets) button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });

/**
 * Makes a button that runs once at a time. `run` may return a sentence to announce.
 * `ask` is a title and a text to confirm first, or a function that gives them at the click.
 */
export function action(text, run, { kind = "plain", label, ask } = {}) {
  const name = `${location.hash} ${label ?? text}`;
  // Not `disabled`, which would drop the keyboard's focus.
  const button = h(`button.${kind}`, { type: "button", "aria-label": label, "aria-disabled": running.has(name) && "true" }, text);
  running.get(name)?.push(button);
  button.onclick = async () => {
    if (running.has(name)) return;
    if (ask && !(await confirmed(...(Array.isArray(ask) ? ask : ask()), text))) return;
    running.set(name, [button]);
    button.ariaDisabled = "true";
    try {
      const outcome = await run();
      if (typeof outcome === "string") announce(outcome);
    } catch (error) {
      announce(error.message, "bad");
    }
    for (const drawn of running.get(name)) drawn.ariaDisabled = null;
    running.delete(name);
    dispatchEvent(new Event("changed"));
  };
  return button;
}

export function copyButton(label, element) {
  async function copy() {
    // Browsers offer the clipboard only to HTTPS and localhost.
    if (!navigator.clipboard) {
      getSelection().selectAllChildren(element);
      return "Selected. Copy it with your keyboard.";
    }
    await navigator.clipboard.writeText(element.textContent);
    return "Copied.";
  }
  return action("Copy", copy, { label });
}

export function announce(text, tone = "plain") {
  const notice = h(`div.notice.${tone}`, h("span", text),
    h("button.quiet", { type: "button", "aria-label": "Dismiss", onclick: () => notice.remove() }, "×"));
  document.querySelector("#notices").replaceChildren(notice);
  setTimeout(() => notice.remove(), tone === "bad" ? 15_000 : 5000);
}

export const dismissErrors = () => document.querySelector(".notice.bad")?.remove();

export function confirmed(title, text, verb, otherwise = "Keep it") {
  const dialog = h("dialog", { "aria-label": title }, h("h2", title), h("p", text),
    h("div.actions",
      h("button", { autofocus: true, onclick: () => dialog.close() }, otherwise),
      h("button.destroy", { onclick: () => dialog.close("yes") }, verb)));
  document.body.append(dialog);
  dialog.showModal();
  // It asks about the page that it was opened on.
  addEventListener("hashchange", () => dialog.close(), { once: true });
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}
