// Builds a version again, starting from the options of one of its builds.

import { announce } from "../actions.js";
import { get, path, remoteFile, send } from "../api.js";
import { fill, h } from "../dom.js";
import { field, setFiles } from "../forms/fields.js";
import { buildOptions } from "../forms/options.js";
import { pipelineRebuild } from "../forms/pipeline.js";
import { readOutline } from "../onnx/outline.js";
import { callout, card, failure, heading, link, loading, reveal } from "../widgets.js";

const versionPath = (build) => path`models/${build.model}/versions/${build.version}`;

/** What `changes` leaves out is as `build` had it, and not as the version's newest build has it. */
export async function queueAgain(build, changes, sample) {
  const { profiles, dims, ...others } = build.options;
  const shapes = changes.profiles === undefined && { profiles, dims };
  const options = JSON.stringify({ ...others, stage: build.staged, ...shapes, ...changes });
  // In one request, so that a refusal leaves the version's sample as it was.
  const form = new FormData();
  form.append("options", options);
  form.append("sample", sample);
  const reply = await send(`${versionPath(build)}/builds`, { method: "POST", body: sample ? form : options });
  location.hash = path`#/builds/${(await reply.json()).build.id}`;
}

export function rebuildView(signal, id) {
  const page = h("div.stack", loading());
  async function load() {
    const build = await get(path`builds/${id}`, signal);
    const version = await get(versionPath(build), signal);
    // A build that failed has no inputs to show, and one that freed the batch size hides the file's own.
    const needsFile = build.backend !== "python" && (!build.inputs.length || build.options.dynamic_batch);
    const outline = needsFile && (await readOutline(remoteFile(`${versionPath(build)}/file`, version.file.bytes)));
    return rebuildForm(signal, build, outline ? outline.inputs : build.inputs, version.sample);
  }
  load().then((form) => fill(page, form), (error) => fill(page, failure(error)));
  return page;
}

function rebuildForm(signal, build, inputs, hasSample) {
  const [was, isPipeline] = [{ ...build.options, stage: build.staged }, build.backend === "python"];
  const options = isPipeline ? pipelineRebuild(was) : buildOptions(was, build.inputs.length ? build.profiles : statedProfiles(build.options, inputs));
  options.setInputs?.(inputs);
  const sample = h("input", { type: "file", accept: ".npz" });
  const [problem, submit] = [h("div.slot"), h("button.primary", "Queue the build")];
  addEventListener("files", (event) => {
    const file = event.detail.find(({ name }) => /\.npz$/i.test(name));
    if (!file || isPipeline) return;
    event.preventDefault();
    setFiles(sample, [file]);
    announce(`Added ${file.name} as the sample.`);
  }, { signal });

  async function queue(event) {
    event.preventDefault();
    if (submit.ariaDisabled) return;
    submit.ariaDisabled = "true";
    try {
      await queueAgain(build, options.values(), sample.files[0]);
    } catch (error) {
      reveal(problem, callout("bad", "The build was not queued", error.message));
      submit.ariaDisabled = null;
    }
  }

  const hint = hasSample ? "It replaces the one that this version has." : "An .npz of real inputs, for verification and INT8.";
  return [
    heading(`Rebuild ${build.model} v${build.version}`, {
      trail: [link("#/models", "Models"), " / ", link(path`#/models/${build.model}`, build.model)],
    }),
    h("form.stack", { onsubmit: queue }, options.elements, !isPipeline && card("Sample", {}, h("div.columns", field("Sample inputs", sample, hint))), problem,
      h("div.row", submit, h("span.muted", "The engine in use keeps serving until the new one is ready."))),
  ];
}

/** `dims` as a profile, with null for the sizes that it leaves to the service. */
function statedProfiles({ profiles, dims }, inputs) {
  if (!Object.keys(dims).length) return profiles;
  const sizes = ({ shape, dim_names: names }, corner) => shape.map((size, axis) => dims[names[axis]]?.[corner] ?? (size < 0 ? null : size));
  const ranges = inputs.filter(({ shape }) => shape).map((one) => [one.name, { min: sizes(one, 0), opt: sizes(one, 1), max: sizes(one, 2) }]);
  return { default: Object.fromEntries(ranges) };
}
