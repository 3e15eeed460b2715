// A batch's clips, with each row's outputs beside its input, to be rejected or accepted.
import { get, path, query, useEvent, usePolled } from "./api.js";
import { Media, Output, STILL, jobLink } from "./clips.js";
import { amount, text } from "./format.js";
import { html, useEffect, useRef, useState } from "./html.js";
import { Filter, Pager, Tabs, amend, amended } from "./navigation.js";
import { Badge, Card, Empty, Loaded, Trouble } from "./parts.js";

const CLIPS_A_PAGE = 32;
const TABS = {
  "": "All clips",
  succeeded: "Good",
  flagged: "Blank or frozen",
  rejected: "Rejected",
  failed: "Failed",
  cancelled: "Cancelled",
  deleted: "Deleted",
};
const WITH_CLIPS = ["succeeded", "flagged", "rejected"];
const FILTERS = {
  id: "Row id",
  where: "column=value",
  score_at_least: "Score from",
  score_below: "Score below",
};

export function Review({ batch, place, params }) {
  const { status, where, id, score_at_least, score_below, cursor } = params;
  const url = `${place}/rows${query({
    ...{ tenant: batch.tenant, id, score_at_least, score_below, cursor },
    status: status ?? (id ? null : WITH_CLIPS),
    where: where?.split(/ & (?=[^=&]+=)/),
    grouped: true,
    limit: CLIPS_A_PAGE,
  })}`;
  // A filter may read the whole batch, so a finished one is read again only for fresh links.
  const page = usePolled(url, batch.completed_at ? 300 : 5);
  const tabs = html`<${Tabs} name="status" options=${TABS} chosen=${status} />`;
  return html`
    <${Card} title="Clips" aside=${tabs}>
      <div class="stack">
        <div class="filters review-filters">
          ${Object.entries(FILTERS).map(([name, label]) => html`<${Filter} name=${name} label=${label} />`)}
          <small><kbd>←</kbd><kbd>→</kbd> clip <kbd>↑</kbd><kbd>↓</kbd> row <kbd>X</kbd> reject <kbd>A</kbd> accept</small>
        </div>
        <${Loaded} from=${page}>
          ${({ data, next_cursor }) =>
            data.length
              ? html`<${Clips} key=${url} rows=${data} next=${next_cursor} batch=${batch} where=${where} />`
              : html`<${Empty}>No row matches.<//>`}
        <//>
      </div>
    <//>
    <${Pager} next=${page.data?.next_cursor} />
  `;
}

function Clips({ rows, next, batch, where }) {
  const [chosen, choose] = useState(rows[0].job_id);
  const [decisions, decide, error] = useDecisions(batch);
  const groups = [...rows.reduce((all, row) => all.set(row.id, [...(all.get(row.id) ?? []), row]), new Map()).values()];

  // If the selected clip leaves the list, no other is selected, or a key press would reject that one.
  function onKey(event) {
    if (event.target.closest("input, select, textarea") || event.ctrlKey || event.metaKey || event.altKey) return;
    const at = rows.findIndex((row) => row.job_id === chosen);
    const group = groups.findIndex((members) => members.includes(rows[at]));
    const key = event.key.toLowerCase();
    const step = { arrowright: 1, arrowleft: -1, arrowdown: 1, j: 1, arrowup: -1, k: -1 }[key];
    const verb = { x: "reject", r: "reject", a: "accept" }[key];
    if (step) {
      const to = /left|right/.test(key) ? rows[at + step] : groups[group + step]?.[0];
      if (to || at < 0) choose((to ?? rows[0]).job_id);
      else if (step > 0 && next && !event.repeat) amend({ cursor: next });
    } else if (verb && rows[at]?.job?.output && !event.repeat) {
      decide(rows[at], verb);
      choose((rows[at + 1] ?? rows[at]).job_id);
    } else return;
    event.preventDefault();
  }
  useEvent(document, "keydown", onKey);

  const clip = (row) => html`
    <${Clip}
      key=${row.job_id}
      row=${row}
      decision=${decisions[row.job_id] ?? row.decision}
      isChosen=${row.job_id === chosen}
      choose=${() => choose(row.job_id)}
      decide=${(verb) => decide(row, verb)}
    />
  `;
  return html`
    <${Trouble} error=${error} />
    ${groups.map(
      (group) => html`
        <section class="take" key=${group[0].id}>
          <${Heading} row=${group[0]} where=${where} />
          <div class="outputs"><${Inputs} row=${group[0]} />${group.map(clip)}</div>
        </section>
      `,
    )}
  `;
}

/** Sends decisions to the server one after another, and shows each once it is stored. */
function useDecisions(batch) {
  const [decisions, setDecisions] = useState({});
  const [error, setError] = useState();
  const queue = useRef(Promise.resolve());
  async function send(row, verb) {
    const body = JSON.stringify({ clips: [{ job_id: row.job_id }] });
    try {
      await get(path`batches/${batch.name}/${verb}?tenant=${batch.tenant}`, { method: "POST", body });
      setDecisions((before) => ({ ...before, [row.job_id]: `${verb}ed` }));
      setError((before) => (before?.of === row.job_id ? null : before));
    } catch ({ message }) {
      setError({ of: row.job_id, message: `Output ${row.output_index} of ${row.id} was not ${verb}ed. ${message}` });
    }
  }
  return [decisions, (row, verb) => (queue.current = queue.current.then(() => send(row, verb))), error];
}

function Heading({ row, where }) {
  const narrowed = (pair) => amended({ where: [where, pair].filter(Boolean).join(" & ") });
  const column = ([name, value]) =>
    typeof value === "object"
      ? html`<small>${name}=${text(value)}</small>`
      : html`<a href=${narrowed(`${name}=${value}`)}><small>${name}=${text(value)}</small></a>`;
  return html`
    <header><code>${row.id}</code>${Object.entries(row.job?.metadata ?? {}).map(column)}</header>
    ${row.job && html`<pre class=${typeof row.job.request.prompt}>${text(row.job.request.prompt, 2)}</pre>`}
  `;
}

const Inputs = ({ row }) =>
  Object.entries(row.input_urls).map(([name, url]) => {
    const { request } = row.job;
    const isImage = (request.controls?.[name.replace("control_", "")] ?? request).input.startsWith("image_");
    return html`
      <figure class="input" key=${name}>
        <div class="poster" style=${shapeOf(row.job)}>
          <${Media} url=${url} isImage=${isImage} ...${STILL} controls />
        </div>
        <figcaption><small>${[name, row.sources[name]].filter(Boolean).join(": ")}</small></figcaption>
      </figure>
    `;
  });

const shapeOf = ({ output }) => output && { "--shape": Math.max(0.75, output.width / output.height) };

function Clip({ row, decision, isChosen, choose, decide }) {
  const { job, verdict, reason } = row;
  const figure = useRef();
  const wasChosen = useRef(isChosen);
  useEffect(() => {
    const video = figure.current.querySelector("video");
    if (isChosen) video?.play().catch(() => {});
    else video?.pause();
    if (isChosen && !wasChosen.current) figure.current.scrollIntoView({ block: "nearest" });
    wasChosen.current = isChosen;
  }, [isChosen]);
  const status = job?.output?.flag ?? row.status;
  const button = (verb, label) =>
    html`<button aria-pressed=${decision === `${verb}ed`} onClick=${() => decide(verb)}>${label}</button>`;
  return html`
    <figure ref=${figure} class="clip" data-decision=${decision} aria-current=${isChosen} onClick=${choose}>
      <div class="poster ${row.status}" style=${job && shapeOf(job)}>
        ${job?.output && html`<${Output} job=${job} ...${STILL} />`}
      </div>
      <div class="marks">${[decision, status !== "succeeded" && status].map((mark) => mark && html`<${Badge} status=${mark} />`)}</div>
      <figcaption>
        <span>
          ${job ? html`<a href=${jobLink(job.id)}>Output ${row.output_index}</a>` : `Output ${row.output_index}`}
          ${verdict && html`<b>${amount(verdict.score)}</b>`}
        </span>
        ${verdict && html`<small title=${verdict.question}>${verdict.answer} (${[verdict.label, verdict.model].filter(Boolean).join(" by ")})</small>`}
        ${reason && decision !== "accepted" && html`<small>${reason.message}</small>`}
        ${job?.output && html`<div class="tools">${button("reject", "Reject")}${button("accept", "Accept")}</div>`}
      </figcaption>
    </figure>
  `;
}
