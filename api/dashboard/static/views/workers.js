// The live and the lost workers, and what each replica is doing.
import { path, usePolled } from "../api.js";
import { Action } from "../buttons.js";
import { jobLink } from "../clips.js";
import { ago, amount, duration, plural, secondsSince, words } from "../format.js";
import { html } from "../html.js";
import { Badge, Card, Empty, Loaded, MEANINGS, Page, Steps } from "../parts.js";

export function Workers() {
  const workers = usePolled("admin/workers", 0.7);
  const card = (lost) => (worker) =>
    html`<${Worker} key=${`${worker.name} ${lost}`} worker=${worker} lost=${lost} />`;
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
        ${({ data, lost }) => [lost.map(card(true)), data.length ? data.map(card(false)) : empty]}
      <//>
    <//>
  `;
}

function Worker({ worker, lost }) {
  const [own, ...lent] = worker.pools;
  const about = [
    worker.model,
    `${worker.replicas.length} × ${worker.replicas[0].elastic ? "elastic" : worker.replicas[0].layout}`,
    `pool ${own}${lent.length ? `, lending to ${lent.join(", ")}` : ""}`,
    worker.version && `reelq ${worker.version}`,
    lost || worker.silent
      ? `last seen ${ago(worker.seen_at)}`
      : `up ${duration(Math.round(secondsSince(worker.started_at)))}`,
  ];
  const teamOf = ({ wide_job }) => worker.replicas.filter((other) => wide_job && other.wide_job === wide_job);
  const replicas = worker.replicas.map(
    (replica) => html`<${Replica} replica=${replica} team=${teamOf(replica)} isSilent=${worker.silent} />`,
  );
  const action = lost ? "forget" : worker.drain ? "resume" : "drain";
  const status = lost ? "lost" : worker.silent ? "silent" : worker.drain;
  const tools = html`
    <div class="tools">
      ${status && html`<${Badge} status=${status} />`}
      ${status !== "silent" && html`<${Action} url=${path`admin/workers/${worker.name}/${action}`}>${words(action)}<//>`}
    </div>
  `;
  return html`
    <${Card} title=${html`${worker.name}<small>${about.filter(Boolean).join(" · ")}</small>`} aside=${tools} note=${MEANINGS[status]}>
      ${lost ? html`<${Loss} worker=${worker} />` : html`<div class="replicas">${replicas}</div>`}
    <//>
  `;
}

function Loss({ worker }) {
  const trouble = worker.replicas.find((replica) => replica.trouble)?.trouble;
  return html`
    <p class="quiet">
      It has died, or cannot reach the database. Any jobs that it held go back to the queue.
      ${trouble && ` Its last report: ${trouble}`}
      ${worker.replaced_by && ` Worker ${worker.replaced_by} has started in its pool since.`}
    </p>
  `;
}

const hardware = ({ hardware, gpus, memory_mb }) =>
  hardware ? `${hardware}, ${amount(memory_mb / 1024)} GiB` : plural(gpus, "GPU");

const numberOf = (replica) => Number(replica.id.split(".").at(-1));

const Team = ({ job, numbers }) => html`
  <a class="team" href=${jobLink(job)}>
    <small class="line">Team of ${Math.min(...numbers)}–${Math.max(...numbers)} · <code>${job}</code></small>
  </a>
`;

const Replica = ({ replica, team, isSilent }) => html`
  <div class="replica ${replica.state} ${replica.wide_job ? "joined" : ""}">
    <header>
      <span>Replica ${numberOf(replica)}</span>
      ${!isSilent && html`<${Badge} status=${replica.state} />`}
    </header>
    <small>${hardware(replica)}</small>
    ${replica.trouble && html`<small>${replica.trouble}</small>`}
    ${replica.wide_job && html`<${Team} job=${replica.wide_job} numbers=${team.map(numberOf)} />`}
    ${!replica.jobs.length && !replica.trouble && !replica.wide_job && html`<small>No job</small>`}
    ${replica.jobs.map(
      (job) => html`
        <a href=${jobLink(job.id)}>
          <small class="line">${job.tenant} · ${job.priority} · <code>${job.id}</code></small>
          <${Steps} progress=${job.progress} />
          ${job.preempted && html`<span><${Badge} status="preempted" /></span>`}
        </a>
      `,
    )}
  </div>
`;
