// A batch's clips, with each row's outputs beside its input, to be rejected or accepted.
import { get, path, query, useEvent, usePolled } from "./api.js";
import { Media, jobLink } from "./clips.js";
import { amount, text } from "./format.js";
import { html, useEffect, useRef, useState } from "./html.js";
import { Badge, Card, Empty, Loaded, Notice, Pager, Tabs, go, link } from "./parts.js";

const CLIPS_A_PAGE = 32;
const TABS = {
  "": "All clips",
  succeeded: "Good",
  flagged: "Flagged",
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
    status: status ?? WITH_CLIPS,
    where: where?.split(/ & (?=[^=&]+=)/),
    grouped: true,
    limit: CLIPS_A_PAGE,
  })}`;
  // A filter may read the whole batch, so a finished one is read again only for fresh links.
  const page = usePolled(url, batch.completed_at ? 300 : 5);
  const tabs = html`<${Tabs} place=${place} params=${params} name="status" options=${TABS} chosen=${status ?? ""} />`;
  return html`
    <${Card} title="Clips" aside=${tabs}>
      <div class="stack">
        <${Filters} place=${place} params=${params} />
        <${Loaded} from=${page}>
          ${({ data, next_cursor }) =>
            data.length
              ? html`<${Clips} key=${url} rows=${data} next=${next_cursor} ...${{ batch, place, params }} />`
              : html`<${Empty}>No row matches.<//>`}
        <//>
      </div>
    <//>
    <${Pager} place=${place} params=${params} next=${page.data?.next_cursor} />
  `;
}

function Filters({ place, params }) {
  function apply({ target: { name, value } }) {
    go(place, { ...params, [name]: value.trim(), cursor: null });
  }
  return html`
    <div class="filters review-filters" onChange=${apply}>
      ${Object.entries(FILTERS).map(
        ([name, label]) =>
          html`<input key=${name + params[name]} name=${name} aria-label=${label} placeholder=${label} defaultValue=${params[name]} />`,
      )}
      <small><kbd>←</kbd><kbd>→</kbd> clip <kbd>↑</kbd><kbd>↓</kbd> row <kbd>X</kbd> reject <kbd>A</kbd> accept</small>
    </div>
  `;
}

function Clips({ rows, next, batch, place, params }) {
  const [chosen, choose] = useState(rows[0].job_id);
  const [decisions, decide, error] = useDecisions(batch);
  const groups = [...rows.reduce((all, row) => all.set(row.id, [...(all.get(row.id) ?? []), row]), new Map()).values()];

  // A chosen clip that has left the list is not replaced by another, which a key would then reject.
  function onKey(event) {
    if (event.target.closest("input, select, textarea") || event.ctrlKey || event.metaKey || event.altKey) return;
    const at = rows.findIndex((row) => row.job_id === chosen);
    const group = groups.findIndex((each) => each.includes(rows[at]));
    const key = event.key.toLowerCase();
    const step = { arrowright: 1, arrowleft: -1, arrowdown: 1, j: 1, arrowup: -1, k: -1 }[key];
    const verb = { x: "reject", r: "reject", a: "accept" }[key];
    if (step) {
      const to = /left|right/.test(key) ? rows[at + step] : groups[group + step]?.[0];
      if (to || at < 0) choose((to ?? rows[0]).job_id);
      else if (step > 0 && next && !event.repeat) go(place, { ...params, cursor: next });
    } else if (verb && rows[at]?.job?.output && !event.repeat) {
      decide(rows[at], verb);
      choose((rows[at + 1] ?? rows[at]).job_id);
    } else return;
    event.preventDefault();
  }
  // The listener must see each move at once, since the next key may come before an effect runs.
  const latest = useRef();
  latest.current = onKey;
  useEvent(document, "keydown", (event) => latest.current(event));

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
    ${error && html`<div class="unsaved"><${Notice} kind="failed">${error}<//></div>`}
    ${groups.map(
      (group) => html`
        <section class="take" key=${group[0].id}>
          <${Heading} row=${group[0]} place=${place} params=${params} />
          <div class="outputs"><${Inputs} row=${group[0]} />${group.map(clip)}</div>
        </section>
      `,
    )}
  `;
}

/** Decisions go to the server one after another, and each shows once it is stored. */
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
      setError({ of: row.job_id, text: `Output ${row.output_index} of ${row.id} was not ${verb}ed. ${message}` });
    }
  }
  return [decisions, (row, verb) => (queue.current = queue.current.then(() => send(row, verb))), error?.text];
}

function Heading({ row, place, params }) {
  const narrowed = (pair) =>
    link(place, { ...params, where: [params.where, pair].filter(Boolean).join(" & "), cursor: null });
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
          <${Media} output=${{ url, num_frames: isImage ? 1 : null }} fragment="#t=0.001" preload="metadata" muted controls />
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
        ${job?.output && html`<${Media} output=${job.output} fragment="#t=0.001" preload="metadata" muted />`}
      </div>
      <div class="marks">${[decision, status !== "succeeded" && status].map((each) => each && html`<${Badge} status=${each} />`)}</div>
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
