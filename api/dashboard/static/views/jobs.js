// The jobs that the key may see, newest first.
import { caller, query, usePolled } from "../api.js";
import { promptOf } from "../cameras.js";
import { Poster, jobLink, useStandings, verdict } from "../clips.js";
import { ago, count, duration, moment, named, words } from "../format.js";
import { html } from "../html.js";
import { Filter, Pager, Tabs, link } from "../navigation.js";
import { Badge, Card, Empty, Loaded, Page, Steps } from "../parts.js";

const STATUSES = { "": "All", ...named(["queued", "running", "succeeded", "failed", "cancelled"]) };
const PRIORITIES = { "": "Any priority", ...named(["interactive", "normal", "bulk"]) };

export function Jobs({ params }) {
  const { status, tenant, pool, batch, error_code, priority, cursor } = params;
  const filters = { status, tenant, pool, batch, error_code, priority };
  const page = usePolled(`jobs${query({ ...filters, cursor, limit: 25 })}`, 1.5);
  const jobs = useStandings(page.data?.data ?? []);
  const empty = query(filters)
    ? html`<${Empty} title="No job matches"><a href=${link("jobs")}>Clear the filters</a><//>`
    : html`<${Empty} title="No jobs yet">${!caller.read_only && html`<a href=${link("try")}>Try a prompt</a> to make the first.`}<//>`;
  return html`
    <${Page} title="Jobs">
      <${Filters} status=${status} tenant=${tenant} />
      <${Loaded} from=${page}>
        ${({ next_cursor }) => html`
          <${Card} flush>
            ${jobs.length ? jobs.map((job) => html`<${Row} key=${job.id} job=${job} />`) : empty}
          <//>
          <${Pager} next=${next_cursor} />
        `}
      <//>
    <//>
  `;
}

function Filters({ status, tenant }) {
  const open = ({ key, target }) => key === "Enter" && (location.hash = jobLink(target.value.trim()));
  const known = usePolled(caller.admin && "dashboard/tenants", 30).data ?? [];
  const tenants = [["", "All tenants"], ...[...known, tenant].filter(Boolean).map((name) => [name, name])];
  return html`
    <div class="filters">
      <${Tabs} name="status" options=${STATUSES} chosen=${status} />
      <input aria-label="Go to job id" placeholder="Go to job id" onKeyDown=${open} />
    </div>
    <div class="filters">
      ${caller.admin && html`<${Filter} name="tenant" label="Tenant" options=${Object.fromEntries(tenants)} />`}
      ${["pool", "batch", "error_code"].map((name) => html`<${Filter} name=${name} label=${words(name)} />`)}
      <${Filter} name="priority" label="Priority" options=${PRIORITIES} />
    </div>
  `;
}

const Row = ({ job }) => html`
  <a class="row" href=${jobLink(job.id)}>
    <${Poster} job=${job} />
    <div class="grows">
      <span class="lines" title=${promptOf(job.request)}>${promptOf(job.request)}</span>
      <small class="line">${[job.tenant, job.pool, job.priority, shape(job)].filter(Boolean).join(" · ")}</small>
    </div>
    <div class="state"><${Badge} status=${verdict(job)} /><${Standing} job=${job} /></div>
    <time title=${moment(job.created_at)}>${ago(job.created_at)}</time>
  </a>
`;

function Standing({ job }) {
  if (job.status === "running") return html`<${Steps} progress=${job.progress} />`;
  if (job.paused) return html`<small>With its batch</small>`;
  if (job.status === "queued" && !job.queue_position) return html`<small>Upsampling</small>`;
  if (job.status === "queued") return html`<small>Position ${count(job.queue_position)}</small>`;
  return html`
    <small class="line" title=${job.cancelled_because}>${job.error?.code ?? `after ${duration(job.timings.total)}`}</small>
    ${job.retried && html`<${Badge} status="retried" />`}
  `;
}

export function shape({ output, request }) {
  if (!output) return null;
  const length = output.num_frames === 1 ? "image" : duration(output.num_frames / output.fps);
  return `${output.width}×${output.height}, ${length}${request.generate_sound ? ", with sound" : ""}`;
}
