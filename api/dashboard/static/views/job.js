// One job: its clip, where its time went, its attempts and its webhooks.
import { Actions } from "../actions.js";
import { path, usePolled } from "../api.js";
import { Player, jobLink, verdict } from "../clips.js";
import { ago, bytes, count, duration, moment, plural, text, words } from "../format.js";
import { html } from "../html.js";
import { Action, Badge, Bar, Card, Facts, Loaded, Notice, Page, Steps, Table } from "../parts.js";
import { shape } from "./jobs.js";

export const useJob = (id) => usePolled(id && path`jobs/${id}`, 0.7);

export function Job({ id, admin }) {
  const polled = useJob(id);
  const tools = polled.data && html`<${JobActions} job=${polled.data} admin=${admin} />`;
  return html`
    <${Page} title=${html`<code>${id}</code>`} back="jobs" tools=${tools}>
      <${Loaded} from=${polled}>
        ${(job) => html`
          <div class="columns">
            <div class="stack">
              <${Screen} job=${job} /><${Remarks} job=${job} /><${Timings} timings=${job.timings} />
            </div>
            <div class="stack">
              ${job.artifacts.actions && html`<${Actions} job=${job} />`}
              <${Texts} job=${job} /><${Details} job=${job} />
            </div>
          </div>
          <${Attempts} id=${id} />
          ${job.request.webhook_url && html`<${Deliveries} id=${id} />`}
        `}
      <//>
    <//>
  `;
}

export function JobActions({ job, admin = true }) {
  const follow = (again) => (location.hash = jobLink(again.id));
  const file = job.output ?? job.artifacts.actions;
  const action = file
    ? html`<a class="button" href=${file.url} download target="_blank">Download</a>`
    : job.finished_at
      ? admin && html`<${Action} key="retry" url=${path`admin/jobs/${job.id}/retry`} then=${follow}>Retry<//>`
      : html`<${Action} key="cancel" url=${path`jobs/${job.id}/cancel`}>Cancel<//>`;
  return html`<${Badge} status=${verdict(job)} />${action}`;
}

/** The clip, or how far it has come. */
export function Screen({ job }) {
  const left = job.eta_seconds && `About ${duration(Math.ceil(job.eta_seconds))} to go`;
  const inside = {
    succeeded: () => job.output && html`<${Player} job=${job} />`,
    running: () => html`<${Steps} progress=${job.progress} /><small>${left}</small>`,
    queued: () =>
      job.queue_position
        ? html`<span>Position ${count(job.queue_position)} in the queue</span><small>${left}</small>`
        : html`<span>Its prompt is being upsampled</span>`,
  }[job.status];
  const shown = inside?.() ?? html`<small>No clip</small>`;
  return html`<div class="screen ${job.output ? "lit" : ""}">${shown}</div>`;
}

export const Remarks = ({ job: { error, warnings } }) => html`
  ${error && html`<${Notice} kind="failed"><code>${error.code}</code> ${error.message}<//>`}
  ${warnings.map((warning) => html`<${Notice} kind="flagged">${warning}<//>`)}
`;

function Timings({ timings: { total, ...stages } }) {
  const timed = Object.entries(stages).filter(([, seconds]) => seconds !== null);
  const longest = Math.max(...timed.map(([, seconds]) => seconds));
  const kind = (name) => (["queued", "paused"].includes(name) ? "queued" : "running");
  const stage = ([name, seconds]) => html`
    <span>${words(name)}</span>
    <${Bar} parts=${{ [kind(name)]: seconds }} total=${longest} label=${name} />
    <span class="figure">${duration(seconds)}</span>
  `;
  return (
    timed.length > 0 &&
    html`
      <${Card} title="Stages" aside=${total && html`<small>${duration(total)} in all</small>`}>
        <div class="stages">${timed.map(stage)}</div>
      <//>
    `
  );
}

function Texts({ job: { request, upsampled_prompt, metadata } }) {
  const texts = {
    Prompt: request.prompt,
    "Upsampled prompt": upsampled_prompt,
    "Negative prompt": request.negative_prompt,
    Metadata: metadata,
  };
  return Object.entries(texts).map(
    ([title, value]) =>
      value && html`<${Card} title=${title}><pre class=${typeof value}>${text(value, 2)}</pre><//>`,
  );
}

function Details({ job }) {
  const { output, provenance: made } = job;
  const facts = {
    Tenant: job.tenant,
    Pool: `${job.pool}, at ${job.priority} priority`,
    Submitted: moment(job.created_at),
    Seed: text(job.request.seed),
    Output: output && `${shape(job)}, ${bytes(output.bytes)}`,
    Model: made && [made.model, made.revision].filter(Boolean).join(" at "),
    Adapter: job.request.lora && `${job.request.lora.name}, at scale ${job.request.lora.scale ?? 1}`,
    "Ran on": made && `${made.gpus} × ${made.device}, ${made.layout}, ${made.dtype}`,
    Sampling:
      made &&
      `${plural(made.request.num_inference_steps, "step")}, guidance ${made.request.guidance_scale}`,
    Approximations: made?.approximations.join(", "),
    "GPU time": duration(job.gpu_seconds),
    "SHA-256": output && html`<code>${output.sha256}</code>`,
  };
  return html`
    <${Card} title="Details">
      <${Facts} of=${facts} />
      <details>
        <summary>Request and provenance as JSON</summary>
        <pre>${text({ request: job.request, provenance: made }, 2)}</pre>
      </details>
    <//>
  `;
}

function Attempts({ id }) {
  const attempts = usePolled(path`jobs/${id}/attempts`, 1.5).data?.data;
  const columns = {
    Attempt: (each) => html`${each.number} <${Badge} status=${each.outcome} />`,
    Replica: (each) => html`${each.replica} <small>${each.layout}</small>`,
    Error: ({ error }) =>
      error && html`<span class="wraps"><code>${error.code}</code> ${error.message}</span>`,
    Started: (each) => moment(each.started_at),
    "GPU time": (each) => duration(each.gpu_seconds),
  };
  return (
    attempts?.length > 0 &&
    html`<${Card} title="Attempts" flush><${Table} columns=${columns} rows=${attempts} figures=${3} /><//>`
  );
}

function Deliveries({ id }) {
  const deliveries = usePolled(path`webhooks/deliveries?job_id=${id}`).data?.data;
  const answer = (last) => last && (last.error ?? `HTTP ${last.status_code}`);
  const columns = {
    Event: (each) => html`<code>${each.type}</code> <${Badge} status=${each.status} />`,
    To: (each) => html`<span class="wraps">${each.url}</span>`,
    "Last answer": (each) => html`<span class="wraps">${answer(each.attempts.at(-1))}</span>`,
    Tries: (each) => count(each.attempts.length),
    "Last try": (each) => ago(each.attempts.at(-1)?.started_at),
    "": (each) =>
      html`<${Action} url=${path`webhooks/deliveries/${each.id}/replay`}>Send again<//>`,
  };
  return (
    deliveries?.length > 0 &&
    html`<${Card} title="Webhooks" flush><${Table} columns=${columns} rows=${deliveries} figures=${3} /><//>`
  );
}
