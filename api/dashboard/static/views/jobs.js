// The jobs that the key may see, newest first.
import { query, usePolled } from "../api.js";
import { Poster, jobLink, verdict } from "../clips.js";
import { ago, count, duration, moment, text, words } from "../format.js";
import { html } from "../html.js";
import { Badge, Card, Empty, Loaded, Page, Pager, Steps, Tabs, go, link } from "../parts.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];
const STATUS_TABS = {
  "": "All",
  ...Object.fromEntries(STATUSES.map((each) => [each, words(each)])),
};

export function Jobs({ params, admin }) {
  const { status, tenant, pool, priority, cursor } = params;
  const filters = { status, tenant, pool, priority };
  const page = usePolled(`jobs${query({ ...filters, cursor, limit: 25 })}`, 1.5);
  const empty = query(filters)
    ? html`<${Empty} title="No job matches"><a href=${link("jobs")}>Clear the filters</a><//>`
    : html`<${Empty} title="No jobs yet">${admin && html`<a href=${link("try")}>Try a prompt</a> to make the first.`}<//>`;
  return html`
    <${Page} title="Jobs">
      <${Filters} key=${query(filters)} filters=${filters} />
      <${Loaded} from=${page}>
        ${({ data, next_cursor }) => html`
          <${Card} flush>
            ${data.length ? data.map((job) => html`<${Row} key=${job.id} job=${job} />`) : empty}
          <//>
          <${Pager} place="jobs" params=${params} next=${next_cursor} />
        `}
      <//>
    <//>
  `;
}

function Filters({ filters }) {
  function apply({ target: { name, value } }) {
    if (name === "id") location.hash = jobLink(value.trim());
    else go("jobs", { ...filters, [name]: value.trim() });
  }
  const field = (name, label) =>
    html`<input name=${name} aria-label=${label} placeholder=${label} defaultValue=${filters[name]} />`;
  return html`
    <div class="filters" onChange=${apply}>
      <${Tabs} place="jobs" params=${filters} name="status" options=${STATUS_TABS} chosen=${filters.status ?? ""} />
      ${field("tenant", "Tenant")} ${field("pool", "Pool")}
      <select name="priority" aria-label="Priority" value=${filters.priority ?? ""}>
        <option value="">Any priority</option>
        ${["interactive", "normal", "bulk"].map((each) => html`<option value=${each}>${words(each)}</option>`)}
      </select>
      ${field("id", "Go to job id")}
    </div>
  `;
}

const Row = ({ job }) => html`
  <a class="row" href=${jobLink(job.id)}>
    <${Poster} job=${job} />
    <div class="grows">
      <span class="line">${text(job.request.prompt)}</span>
      <small class="line">${[job.tenant, job.pool, job.priority, shape(job)].filter(Boolean).join(" · ")}</small>
    </div>
    <div class="state"><${Badge} status=${verdict(job)} /><${Standing} job=${job} /></div>
    <time title=${moment(job.created_at)}>${ago(job.created_at)}</time>
  </a>
`;

function Standing({ job }) {
  if (job.status === "running") return html`<${Steps} progress=${job.progress} />`;
  if (job.status === "queued" && !job.queue_position) return html`<small>Upsampling</small>`;
  if (job.status === "queued") return html`<small>Position ${count(job.queue_position)}</small>`;
  return html`<small class="line">${job.error?.code ?? `after ${duration(job.timings.total)}`}</small>`;
}

export function shape({ output, request }) {
  if (!output) return null;
  const length = output.num_frames === 1 ? "image" : duration(output.num_frames / output.fps);
  return `${output.width}×${output.height}, ${length}${request.generate_sound ? ", with sound" : ""}`;
}
