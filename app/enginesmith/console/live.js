// Keeps a part of the page current, without disturbing whoever is using it.

import { ApiError } from "./api.js";
import { fill, h } from "./dom.js";
import { callout, failure, loading } from "./widgets.js";

const CONTROLS = "a, button, input, select, summary, [tabindex]";

/**
 * Calls `load` every `period` ms until `signal` aborts, and `render` when its result has changed.
 * A "changed" event on the window makes it load at once.
 */
export function live(signal, load, render, period = 2000) {
  const [warning, content] = [h("div.slot"), h("div.stack", loading())];
  let shown;

  async function refresh() {
    try {
      const data = await load();
      const text = JSON.stringify(data);
      fill(warning);
      if (text !== shown) redraw(content, render(data));
      shown = text;
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof ApiError)) reportError(error);
      const isPassing = error.status === 0 || error.status >= 500;
      if (shown === undefined || shown === error.message || !isPassing) {
        if (shown !== error.message) fill(content, failure(error));
        shown = error.message;
      } else if (!warning.hasChildNodes()) {
        fill(warning, callout("warning", "This may be out of date", `${error.message} Trying again.`));
      }
    }
  }

  (async () => {
    while (!signal.aborted) {
      const pause = Promise.withResolvers();
      addEventListener("changed", pause.resolve);
      if (!document.hidden || shown === undefined) await refresh();
      setTimeout(pause.resolve, period);
      await pause.promise;
      removeEventListener("changed", pause.resolve);
    }
  })();
  return h("div.stack", warning, content);
}

/** Replaces the children, and carries over the focus and what was unfolded. */
function redraw(element, children) {
  const controls = () => [...element.querySelectorAll(CONTROLS)];
  const twins = (control) => controls().filter((other) => identity(other) === identity(control));
  const locate = (control) => [control, twins(control).indexOf(control)];
  const focused = element.contains(document.activeElement) && locate(document.activeElement);
  const unfolded = [...element.querySelectorAll("details[open] > summary")].map(locate);
  replace(element, [children].flat(Infinity).filter(Boolean));
  for (const [summary, place] of unfolded) twins(summary)[place]?.parentElement.setAttribute("open", "");
  if (focused && !focused[0].isConnected) {
    (twins(focused[0])[focused[1]] ?? element.closest("main")).focus({ preventScroll: true });
  }
}

/** A child that stays is not moved, which would reset its scrolling and selection. */
function replace(element, children) {
  for (const old of [...element.children]) if (!children.includes(old)) old.remove();
  children.forEach((child, place) => {
    if (element.children[place] !== child) element.insertBefore(child, element.children[place] ?? null);
  });
}

function identity(control) {
  return control.tagName + (control.ariaLabel ?? control.getAttribute("href") ?? control.textContent);
}
