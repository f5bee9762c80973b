// Keeps a part of the page current, without disturbing whoever is using it.

import { ApiError } from "./api.js";
import { fill, h } from "./dom.js";
import { callout, failure, loading } from "./widgets.js";

const CONTROLS = "a, button, input, select, textarea, summary, [tabindex]";

// By part of the page: why it is out of date. One warning stands for all.
const stale = new Map();
// A redraw between the press and the release of a button would swallow the click.
let pressed = Promise.resolve();
addEventListener("pointerdown", () => {
  pressed = new Promise((resolve) => {
    const release = () => setTimeout(resolve, 50);
    for (const name of ["pointerup", "pointercancel"]) addEventListener(name, release, { once: true });
    setTimeout(resolve, 3000); // The list of a select takes the release for itself.
  });
});

function markStale(part, reason) {
  const [before] = stale.values();
  if (reason) stale.set(part, reason);
  else stale.delete(part);
  const [now] = stale.values();
  if (now !== before) fill(document.querySelector("#stale"), now && callout("warning", "This may be out of date", `${now} Trying again.`));
}

/**
 * Calls `load` every `period` ms until `signal` aborts, and `render` when its result has changed.
 * A "changed" event on the window makes it load at once.
 */
export function live(signal, load, render, period = 2000) {
  const content = h("div.stack", loading());
  let shown;
  signal.addEventListener("abort", () => markStale(content));

  async function refresh() {
    try {
      const data = await load();
      const text = JSON.stringify(data);
      await pressed;
      if (signal.aborted) return;
      markStale(content);
      if (text !== shown) redraw(content, () => render(data));
      shown = text;
    } catch (error) {
      if (signal.aborted) return;
      if (!(error instanceof ApiError)) reportError(error);
      const isPassing = error.status === 0 || error.status >= 500;
      if (shown === undefined || shown === error.message || !isPassing) {
        if (shown !== error.message) fill(content, failure(error));
        shown = error.message;
      } else {
        markStale(content, error.message);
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
  return content;
}

/** Replaces the children, and carries over the focus, the caret, the scrolling and what was unfolded. */
function redraw(element, render) {
  const controls = () => [...element.querySelectorAll(CONTROLS)];
  const twins = (control) => controls().filter((other) => identity(other) === identity(control));
  const locate = (control) => [control, twins(control).indexOf(control)];
  const focused = element.contains(document.activeElement) && locate(document.activeElement);
  const unfolded = [...element.querySelectorAll("details[open] > summary")].map(locate);
  const scrollers = () => [...element.querySelectorAll(".scroll, textarea")];
  const scrolled = scrollers().map(({ scrollLeft, scrollTop }) => [scrollLeft, scrollTop]);
  // Removing the focused control lays the page out, which would scroll up if it were short by then.
  element.style.minHeight = `${element.offsetHeight}px`;
  // Only now, as a view may move the controls that it keeps, which takes their focus.
  replace(element, [render()].flat(Infinity).filter(Boolean));
  scrollers().forEach((scroller, place) => scroller.scrollTo(...(scrolled[place] ?? [0, 0])));
  for (const [summary, place] of unfolded) twins(summary)[place]?.parentElement.setAttribute("open", "");
  element.style.minHeight = "";
  if (focused && focused[0] !== document.activeElement) {
    const [[old], twin] = [focused, twins(focused[0])[focused[1]]];
    (twin ?? element.closest("main")).focus({ preventScroll: true });
    if (twin?.type === "textarea") twin.setSelectionRange(old.selectionStart, old.selectionEnd);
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
  const label = control.closest(".field")?.querySelector("label") ?? control;
  return control.tagName + (control.ariaLabel ?? control.getAttribute("href") ?? label.textContent);
}
