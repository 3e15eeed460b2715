// Batches with their progress, and one batch with its clips.
import { path, query, usePolled } from "../api.js";
import { Action } from "../buttons.js";
import { Deliveries } from "../deliveries.js";
import { ago, amount, count, duration, moment, plural, words } from "../format.js";
import { html, useState } from "../html.js";
import { Pager, link } from "../navigation.js";
import { Badge, Bar, Card, Empty, Loaded, Notice, Page, Table, Tile, withCode } from "../parts.js";
import { Review } from "../review/review.js";

export const batchLink = (name, tenant, params) => link(path`batches/${name}`, { tenant, ...params });

const made = ({ counts }) => counts.succeeded + counts.flagged;
const progress = (batch) => `${count(made(batch))} of ${plural(batch.rows, "row")} made`;

/** A batch's status. That of a completed one says so if some of its rows have no clip. */
function standingOf(batch) {
  if (batch.status !== "completed" || made(batch) === batch.rows) return batch.status;
  const { failed, cancelled, deleted } = batch.counts;
  if (!failed && !cancelled) return made(batch) ? "completed" : "deleted";
  return made(batch) || deleted ? "partly_made" : "nothing_made";
}

function Progress({ batch }) {
  const { succeeded, flagged, failed, cancelled, deleted, running } = batch.counts;
  const parts = { succeeded, flagged, failed, cancelled: cancelled + deleted, running };
  return html`<${Bar} parts=${parts} total=${batch.rows} label=${progress(batch)} />`;
}

export function Batches({ params }) {
  const page = usePolled(`batches${query({ cursor: params.cursor })}`);
  const empty = html`
    <${Empty} title="No batches yet">
      Turn a file of prompts into a dataset with <code>reelq submit prompts.csv --name NAME</code>.
    <//>
  `;
  return html`
    <${Page} title="Batches">
      <${Loaded} from=${page}>
        ${({ data, next_cursor }) => html`
          <${Card} flush>${data.length ? data.map((batch) => html`<${Row} batch=${batch} />`) : empty}<//>
          <${Pager} next=${next_cursor} />
        `}
      <//>
    <//>
  `;
}

const Row = ({ batch }) => html`
  <a class="row" href=${batchLink(batch.name, batch.tenant)}>
    <div class="grows">
      <span class="line">${batch.name}</span>
      <small class="line">${[batch.tenant, batch.pool, batch.model].filter(Boolean).join(" · ")}</small>
    </div>
    <div class="grows steps">
      <${Progress} batch=${batch} />
      <small>
        ${progress(batch)}
        ${batch.eta_seconds > 0 && ` · ${duration(Math.ceil(batch.eta_seconds))} to go`}
      </small>
    </div>
    <div class="state"><${Badge} status=${standingOf(batch)} /></div>
    <time title=${moment(batch.created_at)}>${ago(batch.created_at)}</time>
  </a>
`;

export function Batch({ id, params }) {
  const polled = usePolled(path`batches/${id}` + query({ tenant: params.tenant }));
  const [retry, setRetry] = useState();
  const tools = polled.data && html`<${Steering} batch=${polled.data} onRetry=${setRetry} />`;
  return html`
    <${Page} title=${id} back="batches" tools=${tools}>
      <${Loaded} from=${polled}>
        ${(batch) => html`
          ${retry && !batch.completed_at && html`<${Retried} answer=${retry} batch=${batch} />`}
          ${batch.warnings.map((warning) => html`<${Notice} kind="flagged">${withCode(warning)}<//>`)}
          <${Summary} batch=${batch} />
          ${batch.failures.length > 0 && html`<${Causes} causes=${batch.failures} />`}
          <${Deliveries} of=${{ batch: batch.name, tenant: batch.tenant }} since=${batch.created_at} />
          <${Review} batch=${batch} params=${params} />
        `}
      <//>
    <//>
  `;
}

function Retried({ answer: { retried, left }, batch }) {
  const stillLeft = left > 0 && batch.counts.failed + batch.counts.cancelled > 0;
  const isPaused = batch.status === "paused";
  return html`
    <${Notice} kind="retried ${stillLeft || isPaused ? "flagged" : "succeeded"}">
      Queued ${plural(retried, "row")} again.
      ${stillLeft && ` The tenant's limit on queued jobs left no room for ${count(left)} more, so retry again later.`}
      ${isPaused && " The batch is paused, so nothing starts until you resume it."}
    <//>
  `;
}

function Steering({ batch, onRetry }) {
  const action = (verb, question) => {
    const url = path`batches/${batch.name}/${verb}?tenant=${batch.tenant}`;
    return html`<${Action} key=${verb} url=${url} question=${question} then=${verb === "retry" ? onRetry : undefined}>${words(verb)}<//>`;
  };
  const { status, counts } = batch;
  const left = plural(counts.queued + counts.running, "row");
  return html`
    <${Badge} status=${standingOf(batch)} />
    <a class="button" href=${link("jobs", { batch: batch.name, tenant: batch.tenant })}>Its jobs</a>
    ${status === "running" && action("pause")} ${status === "paused" && action("resume")}
    ${counts.failed + counts.cancelled > 0 && action("retry")}
    ${["running", "paused"].includes(status) && action("cancel", `Cancel the ${left} left of ${batch.name}?`)}
  `;
}

const Summary = ({ batch }) => html`
  <div class="tiles">
    <${Tile} label="Made" value=${count(made(batch))}>of ${plural(batch.rows, "row")}<//>
    ${batch.rejected > 0 && html`<${Tile} label="Rejected" value=${count(batch.rejected)}>in review, and left out of exports<//>`}
    <${batch.completed_at ? Took : Pace} batch=${batch} />
    <${Tile} label="GPU time" value=${duration(batch.gpu_seconds)}>
      for ${batch.tenant}, in pool ${batch.pool}
    <//>
  </div>
  <${Card}>
    <div class="stack">
      <${Progress} batch=${batch} />
      <div class="legend">
        ${Object.entries(batch.counts).map(
          ([kind, rows]) => rows > 0 && html`<span class=${kind}>${count(rows)} ${kind.replace("flagged", "blank or frozen")}</span>`,
        )}
      </div>
    </div>
  <//>
`;

const Pace = ({ batch: { rows_per_hour, eta_seconds } }) => html`
  <${Tile} label="Rate" value=${amount(rows_per_hour)}>rows an hour<//>
  <${Tile} label="Time left" value=${duration(eta_seconds && Math.ceil(eta_seconds))}>at that rate<//>
`;

const Took = ({ batch: { status, created_at, completed_at } }) => html`
  <${Tile} label=${status === "cancelled" ? "Cancelled after" : "Took"} value=${duration((new Date(completed_at) - new Date(created_at)) / 1000)}>
    until ${moment(completed_at)}
  <//>
`;

function Causes({ causes }) {
  const columns = {
    Cause: ({ code }) => html`<code>${code}</code>`,
    "For example": (cause) =>
      html`<span class="wraps">${cause.example_id}: ${cause.message}</span>`,
    Rows: ({ rows }) => count(rows),
  };
  return html`<${Card} title="Failures" flush><${Table} columns=${columns} rows=${causes} figures=${2} /><//>`;
}
