// Builds a version again, starting from the options of one of its builds.

import { call, get, path } from "../api.js";
import { fill, h } from "../dom.js";
import { buildOptions } from "../forms/options.js";
import { callout, failure, heading, link, loading } from "../widgets.js";

export function rebuildView(signal, id) {
  const page = h("div.stack", loading());
  get(path`builds/${id}`, signal).then(
    (build) => fill(page, rebuildForm(build)),
    (error) => fill(page, failure(error)),
  );
  return page;
}

function rebuildForm(build) {
  const stated = build.options;
  const options = buildOptions(build.inputs, stated, build.inputs.length ? build.profiles : stated.profiles);
  const [problem, submit] = [h("div.slot"), h("button.primary", "Queue the build")];

  async function queue(event) {
    event.preventDefault();
    if (submit.ariaDisabled) return;
    submit.ariaDisabled = "true";
    const values = options.values();
    // The service would keep those of the version's newest build, which may be another one.
    const kept = values.profiles === undefined && { profiles: stated.profiles, dims: stated.dims };
    try {
      const url = path`models/${build.model}/versions/${build.version}/builds`;
      location.hash = path`#/builds/${(await call("POST", url, { ...values, ...kept })).build.id}`;
    } catch (error) {
      fill(problem, callout("bad", "The build was not queued", error.message));
      submit.ariaDisabled = null;
    }
  }

  return [
    heading(`Rebuild ${build.model} v${build.version}`, {
      trail: [link("#/models", "Models"), " / ", link(path`#/models/${build.model}`, build.model)],
    }),
    h("form.stack", { onsubmit: queue }, options.elements, problem,
      h("div.row", submit, h("span.muted", "The engine in use keeps serving until the new one is ready."))),
  ];
}
