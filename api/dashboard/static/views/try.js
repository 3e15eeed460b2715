// A form that submits a job, beside the job.
import { post, usePolled } from "../api.js";
import { jobLink } from "../clips.js";
import { html, useState } from "../html.js";
import { Loaded, Notice, Page, go } from "../parts.js";
import { JobActions, Remarks, Screen, useJob } from "./job.js";

const EXAMPLES = { demo: "a red ball moves left on sand" };
const NUMBERS = { num_frames: "Frames", num_inference_steps: "Steps", guidance_scale: "Guidance" };

export function Try({ params }) {
  const polled = useJob(params.job);
  const show = (job) => html`
    <${Screen} job=${job} /><${Remarks} job=${job} />
    <div class="tools"><${JobActions} job=${job} /><a class="button" href=${jobLink(job.id)}>Details</a></div>
  `;
  return html`
    <${Page} title="Try a prompt">
      <div class="columns">
        <${Form} />
        <div class="stack">
          ${
            params.job
              ? html`<${Loaded} from=${polled}>${show}<//>`
              : html`<div class="screen"><small>Your clip plays here</small></div>`
          }
        </div>
      </div>
    <//>
  `;
}

function Form() {
  const [state, setState] = useState({});
  const workers = usePolled("admin/workers", 5).data?.data;
  const pools = new Map(workers?.flatMap((each) => each.pools.map((pool) => [pool, each.model])));
  const example = EXAMPLES[workers?.[0]?.model] ?? "A robot arm stacks three wooden blocks";

  // Numbers go as text, which the API takes: JavaScript's own cannot hold every seed.
  async function submit(event) {
    event.preventDefault();
    setState({ busy: true });
    try {
      const fields = [...new FormData(event.target)].filter(([, value]) => value.trim());
      go("try", { job: (await post("jobs", Object.fromEntries(fields))).id });
      setState({});
    } catch (error) {
      setState({ error });
    }
  }
  const field = (label, attributes) =>
    html`<label>${label}<input placeholder="Default" ...${attributes} /></label>`;
  return html`
    <form class="card stack" onSubmit=${submit}>
      <label>Prompt<textarea name="prompt" rows="4" required autofocus placeholder=${example} /></label>
      <label>Negative prompt<textarea name="negative_prompt" rows="2" /></label>
      <div class="fields">
        ${field("Size", { name: "size", list: "sizes" })}
        ${Object.entries(NUMBERS).map(([name, label]) => field(label, { name, inputmode: "decimal" }))}
        ${field("Seed", { name: "seed", placeholder: "Random" })}
        <label>
          Priority
          <select name="priority">
            <option value="interactive">Interactive</option>
            <option value="normal">Normal</option>
          </select>
        </label>
      </div>
      <datalist id="sizes">${["256p", "480p", "720p"].map((size) => html`<option value=${size} />`)}</datalist>
      ${
        pools.size > 0 &&
        html`<label>
        Model
        <select name="pool">
          ${[...pools].map(
            ([pool, model]) =>
              html`<option key=${pool} value=${pool}>${model}, in pool ${pool}</option>`,
          )}
        </select>
      </label>`
      }
      <label class="check"><input type="checkbox" name="generate_sound" value="true" />With sound</label>
      ${workers?.length === 0 && html`<${Notice} kind="flagged">No worker is running, so the job will wait.<//>`}
      ${state.error && html`<${Notice} kind="failed">${state.error.message}<//>`}
      <button class="primary" disabled=${state.busy}>Generate</button>
    </form>
  `;
}
