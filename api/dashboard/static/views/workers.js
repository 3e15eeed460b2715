// The live workers, and what each replica is doing.
import { path, usePolled } from "../api.js";
import { jobLink } from "../clips.js";
import { duration, plural, secondsSince } from "../format.js";
import { html } from "../html.js";
import { Action, Badge, Card, Empty, Loaded, Page, Steps } from "../parts.js";

export function Workers() {
  const workers = usePolled("admin/workers", 0.7);
  const card = (worker) => html`<${Worker} key=${worker.name} worker=${worker} />`;
  const empty = html`
    <${Card}>
      <${Empty} title="No worker is running">
        Start one with <code>reelq worker MODEL</code>, and it shows here.
      <//>
    <//>
  `;
  return html`
    <${Page} title="Workers">
      <${Loaded} from=${workers}>
        ${({ data }) => (data.length ? data.map(card) : empty)}
      <//>
    <//>
  `;
}

function Worker({ worker }) {
  const [own, ...lent] = worker.pools;
  const about = [
    worker.model,
    `${worker.replicas.length} × ${worker.replicas[0].layout}`,
    `pool ${own}${lent.length ? `, lending to ${lent.join(", ")}` : ""}`,
    `up ${duration(Math.round(secondsSince(worker.started_at)))}`,
  ];
  const tools = html`
    <div class="tools">
      ${worker.drain && html`<${Badge} status=${worker.drain} />`}
      <${Action} url=${path`admin/workers/${worker.name}/${worker.drain ? "resume" : "drain"}`}>
        ${worker.drain ? "Resume" : "Drain"}
      <//>
    </div>
  `;
  return html`
    <${Card} title=${html`${worker.name}<small>${about.filter(Boolean).join(" · ")}</small>`} aside=${tools}>
      <div class="replicas">${worker.replicas.map((each) => html`<${Replica} replica=${each} />`)}</div>
    <//>
  `;
}

const Replica = ({ replica }) => html`
  <div class="replica ${replica.state}">
    <header>
      <span>Replica ${replica.id.split(".").at(-1)} <small>${plural(replica.gpus, "GPU")}</small></span>
      <${Badge} status=${replica.state} />
    </header>
    ${replica.trouble && html`<small>${replica.trouble}</small>`}
    ${!replica.jobs.length && !replica.trouble && html`<small>No job</small>`}
    ${replica.jobs.map(
      (job) => html`
        <a href=${jobLink(job.id)}>
          <small class="line">${job.tenant} · ${job.priority} · <code>${job.id}</code></small>
          <${Steps} progress=${job.progress} />
        </a>
      `,
    )}
  </div>
`;
