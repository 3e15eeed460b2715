// One job: its clip, where its time went, its attempts and its webhooks.
import { Actions } from "../actions.js";
import { caller, path, usePolled } from "../api.js";
import { Action, ignoreSecondClick } from "../buttons.js";
import { CameraNames, cameraLabel, captionsOf } from "../cameras.js";
import { Player, jobLink, useStandings, verdict } from "../clips.js";
import { Deliveries } from "../deliveries.js";
import { amount, bytes, count, duration, masked, moment, plural, text, words } from "../format.js";
import { html } from "../html.js";
import { Badge, Bar, Card, Facts, Loaded, MEANINGS, Missing, Notice, OVERLAP, Page, Steps, Table, withCode } from "../parts.js";
import { Input, clipShape, inputsOf, useInStep } from "../previews.js";
import { batchLink } from "./batches.js";
import { shape } from "./jobs.js";

/** The job's poll, and its links to its files, its batch and its retries. */
export function useJob(id) {
  const polled = usePolled(id && path`jobs/${id}`, 0.7);
  // When the job ends, the change of pace reads them again at once.
  const links = usePolled(id && path`dashboard/jobs/${id}/links`, polled.data?.finished_at ? 5 : 10);
  const [job] = useStandings(polled.data ? [polled.data] : []);
  return { polled: { ...polled, data: job }, links: links.data, linksError: !polled.error && links.error };
}

export function Job({ id }) {
  const { polled, links, linksError } = useJob(id);
  const tools = polled.data && html`<${JobActions} job=${polled.data} links=${links} />`;
  return html`
    <${Page} title=${html`<code>${id}</code>`} back="jobs" tools=${tools}>
      <${Loaded} from=${polled}>
        ${(job) => html`
          <div class="columns">
            <div class="stack">
              <${Screen} job=${job} /><${Remarks} job=${job} linksError=${linksError} /><${Timings} timings=${job.timings} />
            </div>
            <div class="stack">
              <${Actions} job=${job} />
              <${Cameras} job=${job} links=${links} /><${Texts} job=${job} /><${Details} job=${job} links=${links} />
            </div>
          </div>
          <${Attempts} id=${id} />
          ${job.request.webhook_url && html`<${Deliveries} of=${{ job_id: id }} />`}
        `}
      <//>
    <//>
  `;
}

export function JobActions({ job, links }) {
  const follow = (again) => (location.hash = jobLink(again.id));
  function action() {
    if (!job.finished_at) return html`<${Action} key="cancel" url=${path`jobs/${job.id}/cancel`}>Cancel<//>`;
    if (!links) return null;
    const file = links.downloads.video ?? links.downloads.actions;
    if (job.status === "succeeded") return file && html`<${Download} file=${file} class="button">Download<//>`;
    const go = (address, label) => html`<a class="button" href=${address} onClickCapture=${ignoreSecondClick}>${label}</a>`;
    if (links.retries.length) return go(jobLink(links.retries.at(-1)), "See its retry");
    if (links.batch) return links.row_id && !caller.read_only && go(batchLink(links.batch, job.tenant), "Retry from its batch");
    return caller.admin && html`<${Action} key="retry" url=${path`admin/jobs/${job.id}/retry`} then=${follow}>Retry<//>`;
  }
  return html`<${Badge} status=${verdict(job)} />${action()}`;
}

const Download = ({ file, ...rest }) => html`<a href=${file.url} download=${file.name} ...${rest} />`;

/** The clip, or how far it has come, above the job's inputs. */
export function Screen({ job }) {
  const root = useInStep(".screen video");
  const left = job.eta_seconds > 0 && `About ${duration(Math.ceil(job.eta_seconds))} to go`;
  const inside = {
    succeeded: () => job.output && html`<${Player} job=${job} />`,
    running: () => html`<${Steps} progress=${job.progress} /><small>${job.preempted ? MEANINGS.preempted : left}</small>`,
    queued: () =>
      job.queue_position
        ? html`<span>Position ${count(job.queue_position)} in the queue</span><small>${left}</small>`
        : html`<span>${job.paused ? "Its batch is paused" : "Its prompt is being upsampled"}</span>`,
  }[job.status];
  const shown = inside?.() ?? html`<small>No clip</small>`;
  const isMosaic = job.output && job.request.views;
  const inputs = inputsOf(job).map((name) => html`<${Input} key=${name} job=${job} name=${name} />`);
  return html`
    <div class="stack" ref=${root}>
      <div class="screen ${job.output ? "lit" : ""} ${isMosaic ? "mosaic" : ""}" style=${clipShape(job)}>
        ${shown}${isMosaic && html`<${CameraNames} job=${job} />`}
      </div>
      ${inputs.length > 0 && html`<div class="outputs" style=${job.request.views && { "--figures": "1" }}>${inputs}</div>`}
    </div>
  `;
}

export const Remarks = ({ job: { error, output, warnings, cancelled_because }, linksError }) => html`
  ${cancelled_because && html`<${Notice} kind="cancelled">${cancelled_because}<//>`}
  ${linksError && html`<${Missing} what="links to its files, batch and retries" error=${linksError} />`}
  ${output?.flag && html`<${Notice} kind="flagged">${words(output.flag)}: ${MEANINGS[output.flag]}<//>`}
  ${error && html`<${Notice} kind="failed"><code>${error.code}</code> ${withCode(error.message)}<//>`}
  ${warnings.map((warning) => html`<${Notice} kind="flagged">${withCode(warning)}<//>`)}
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
      <${Card} title="Stages" aside=${total && html`<small>${duration(total)} in all</small>`} note=${stages.encode > 0 && OVERLAP}>
        <div class="stages">${timed.map(stage)}</div>
      <//>
    `
  );
}

function Cameras({ job, links }) {
  function camera([name, caption]) {
    const [clip, file] = [job.views[name], links?.downloads[`video_${name}`]];
    return html`
      <div key=${name}>
        <div class="tools">
          <strong title=${name}>${cameraLabel(name)}</strong>
          ${clip?.flag && html`<${Badge} status=${clip.flag} />`}
          ${clip?.fidelity?.score != null && html`<small>fidelity ${amount(clip.fidelity.score)}</small>`}
          ${file && html`<${Download} file=${file}>Download<//>`}
        </div>
        <pre class=${typeof caption}>${text(caption, 2)}</pre>
      </div>
    `;
  }
  return job.request.views && html`<${Card} title="Cameras"><div class="stack captions">${captionsOf(job.request).map(camera)}</div><//>`;
}

function Texts({ job: { request, upsampled_prompt, metadata } }) {
  const texts = {
    Prompt: !request.views && request.prompt,
    "Upsampled prompt": upsampled_prompt,
    "Negative prompt": request.negative_prompt,
    Metadata: metadata,
  };
  return Object.entries(texts).map(
    ([title, value]) =>
      value && html`<${Card} title=${title}><pre class=${typeof value}>${text(value, 2)}</pre><//>`,
  );
}

function Details({ job, links }) {
  const { output, provenance: made } = job;
  const request = { ...job.request, webhook_url: masked(job.request.webhook_url) };
  const facts = {
    ...(links && related(links, job.tenant)),
    Tenant: job.tenant,
    Pool: `${job.pool}, at ${job.priority} priority`,
    Submitted: moment(job.created_at),
    Seed: text(job.request.seed),
    Output: output && `${shape(job)}, ${bytes(output.bytes)}`,
    Fidelity: job.fidelity?.score != null && `${amount(job.fidelity.score)}, and lowest at frame ${job.fidelity.worst_frame}`,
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
        <pre>${text({ request, provenance: made }, 2)}</pre>
      </details>
    <//>
  `;
}

function related({ batch, row_id, output_index, retry_of, retries, downloads }, tenant) {
  const toJob = (id) => html`<div><a href=${jobLink(id)}><code>${id}</code></a></div>`;
  const others = Object.entries(downloads).filter(([name]) => !name.startsWith("video_")); // Each camera has its own link.
  const files = others.map(([name, file]) => html`<${Download} file=${file}>${words(name)}<//>`);
  return {
    Batch: batch && html`<a href=${batchLink(batch, tenant)}>${batch}</a>`,
    Row: row_id && html`<a href=${batchLink(batch, tenant, { id: row_id })}>${row_id}</a>, output ${output_index}`,
    "Retry of": retry_of && toJob(retry_of),
    "Retried as": retries.length > 0 && retries.map(toJob),
    Files: files.length > 1 && html`<div class="tools">${files}</div>`,
  };
}

function Attempts({ id }) {
  const { data, error } = usePolled(path`jobs/${id}/attempts`, 1.5);
  if (error && !data) return html`<${Missing} what="attempts" error=${error} />`;
  const attempts = data?.data;
  const columns = {
    Attempt: (attempt) => html`${attempt.number} <${Badge} status=${attempt.outcome} />`,
    Replica: (attempt) => html`${attempt.replica} <small>${attempt.layout}</small>`,
    Error: ({ error }) =>
      error && html`<span class="wraps"><code>${error.code}</code> ${error.message}</span>`,
    Started: (attempt) => moment(attempt.started_at),
    "GPU time": (attempt) => duration(attempt.gpu_seconds),
  };
  return (
    attempts?.length > 0 &&
    html`<${Card} title="Attempts" flush><${Table} columns=${columns} rows=${attempts} figures=${3} /><//>`
  );
}
