// The clips of a page, in takes. A take is a row's outputs after its inputs, with a line for each camera.
import { caller, useEvent } from "../api.js";
import { ignoreSecondClick } from "../buttons.js";
import { CameraNames, cameraLabel, captionsOf, withoutCameras } from "../cameras.js";
import { Output, jobLink } from "../clips.js";
import { amount, text } from "../format.js";
import { html, useEffect, useRef, useState } from "../html.js";
import { STILL } from "../media.js";
import { amended, here } from "../navigation.js";
import { Badge } from "../parts.js";
import { Input, InputPreview, clipShape, inputLabel, inputsOf, useInStep } from "../previews.js";
import { decide, unitOf, useDecisions } from "./decisions.js";
import { useSelection } from "./selection.js";
import { termOf } from "./where.js";

const ALONG = { arrowright: 1, arrowleft: -1 };
const ACROSS = { arrowdown: 1, j: 1, arrowup: -1, k: -1 };
const VERBS = { x: "reject", r: "reject", a: "accept" };
const HOLDS = { f: "worst", " ": "paused" };
// All clips of a take play in step, unless there are more than a browser decodes with ease.
const MOST_CLIPS_IN_STEP = 8;

const groupsOf = (rows, keyOf) => [...Map.groupBy(rows, keyOf).values()];

/**
 * `wipe` names the input that lies over the chosen clip. Without one, inputs stand beside it.
 * `rank` orders a row's outputs, except in a group, whose cameras keep theirs above each other.
 */
export function Takes({ batch, page: { data, next_cursor }, askedAt, rank, wipe, nextWipe }) {
  const takes = groupsOf(data, (row) => (row.group ? `group ${row.group}` : `row ${row.id}`));
  const ranked = (take) => (take[0].group ? take : take.toSorted((one, other) => rank(one) - rank(other)));
  const lines = takes.map((take) => groupsOf(ranked(take), (row) => row.id));
  const rows = lines.flat(2);
  const selection = useSelection(rows, next_cursor);
  const decisionOf = useDecisions(batch, askedAt);
  const at = rows.findIndex((row) => row.job_id === selection.chosen);
  const chosen = rows[at];
  // A held clip stands still: `paused` where it was, or at its `worst` frame.
  const [held, setHeld] = useState({});
  function hold({ job_id: id }, how) {
    const playsOn = held.id === id && (how === held.how || how === "paused");
    setHeld(playsOn ? {} : { id, how });
  }
  useEffect(() => setHeld((held) => (held.id === selection.chosen ? held : {})), [selection.chosen]);

  function onKey(event) {
    const key = event.key.toLowerCase();
    const taken = key === " " ? "input, select, textarea, button" : "input, select, textarea";
    if (event.target.closest(taken) || event.ctrlKey || event.metaKey || event.altKey) return;
    if (ALONG[key]) selection.move(rows[at + ALONG[key]]?.job_id, ALONG[key], !event.repeat);
    else if (ACROSS[key]) selection.move(selection.across(ACROSS[key]), ACROSS[key], !event.repeat);
    else if (key === "w") nextWipe();
    else if (!(HOLDS[key] || (VERBS[key] && !caller.read_only)) || !chosen?.job?.output) return;
    else if (!event.repeat && selection.confirmInView()) act(key);
    event.preventDefault();
  }
  function act(key) {
    if (HOLDS[key]) return hold(chosen, HOLDS[key]);
    decide(batch, chosen, VERBS[key]);
    // The other cameras of a group are decided with the first, so the next clip is none of them.
    const seen = new Set(rows.slice(0, at + 1).map((row) => unitOf(batch, row)));
    selection.move(rows.find((row) => !seen.has(unitOf(batch, row)))?.job_id, 1, true);
  }
  useEvent(document, "keydown", onKey);

  const clip = (row) => html`
    <${Clip}
      key=${row.job_id}
      ...${{ row, ...decisionOf(row) }}
      role=${row === chosen ? "leads" : chosen && unitOf(batch, row) === unitOf(batch, chosen) && "follows"}
      held=${held.id === row.job_id && held.how}
      wipe=${wipe}
      choose=${() => selection.choose(row.job_id)}
      hold=${(how) => hold(row, how)}
      decide=${(verb) => decide(batch, row, verb)}
    />
  `;
  const figures = Math.max(...lines.flat().map((line) => line.length + (wipe ? 0 : inputsOf(line[0].job).length)));
  return html`
    <div class="takes ${wipe ? "wiped" : ""} ${rows[0].job?.request.views ? "mosaics" : ""}" style=${{ "--figures": String(figures), ...clipShape(rows[0].job) }}>
      ${lines.map((cameras) => html`<${Take} key=${cameras[0][0].group ?? cameras[0][0].id} ...${{ cameras, chosen, wipe, clip }} />`)}
    </div>
  `;
}

function Take({ cameras, chosen, wipe, clip }) {
  const rows = cameras.flat();
  const root = useInStep(".leads > .poster > video", rows.includes(chosen));
  const camera = (line) => html`
    <div class="outputs" key=${line[0].id}>
      ${line[0].group && html`<code>${line[0].id}</code>`}
      ${!wipe && html`<${Inputs} line=${line} chosen=${chosen} />`}${line.map(clip)}
    </div>
  `;
  return html`
    <section class="take ${rows.length <= MOST_CLIPS_IN_STEP ? "follows" : ""}" ref=${root}>
      <${Heading} rows=${rows} />
      <div class="cameras">${cameras.map(camera)}</div>
    </section>
  `;
}

function Heading({ rows }) {
  const [{ id, group, job }] = rows;
  const isShared = ([name, value]) => rows.every((row) => !row.job || text(row.job.metadata?.[name]) === text(value));
  const narrowed = (term) => amended({ where: [here().params.where, term].filter(Boolean).join(" & ") });
  function column([name, value]) {
    const label = html`<small>${name}=${text(value)}</small>`;
    return typeof value === "object" ? label : html`<a href=${narrowed(termOf(name, value))}>${label}</a>`;
  }
  return html`
    <div>
      <header><code>${group ?? id}</code>${Object.entries(job?.metadata ?? {}).filter(isShared).map(column)}</header>
      ${job && html`<${Prompt} request=${job.request} />`}
    </div>
  `;
}

function Prompt({ request }) {
  if (!request.views) return html`<pre class=${typeof request.prompt}>${text(request.prompt, 2)}</pre>`;
  const line = ([camera, caption]) => html`<div><b>${cameraLabel(camera)}</b> ${text(caption)}</div>`;
  return html`<pre class="string">${captionsOf(request).map(line)}</pre>`;
}

/** The chosen output's inputs. Outputs that differ only in their seed show the first one's previews. */
function Inputs({ line, chosen }) {
  const started = line.filter((row) => inputsOf(row.job).length);
  const unseeded = (row) => text({ ...row.job.request, seed: null });
  const row = started.includes(chosen) ? started.find((other) => unseeded(other) === unseeded(chosen)) : started[0];
  return inputsOf(row?.job).map((name) => html`<${Input} key=${name} job=${row.job} name=${name} source=${row.sources[name]} />`);
}

/** The chosen clip's `role` is `leads`, and that of its group's other cameras is `follows`. */
function Clip({ row, decision, pending, role, held, wipe, choose, hold, decide }) {
  const { job, reason } = row;
  const poster = useRef();
  const leads = role === "leads";
  const worst = job?.fidelity?.worst_frame ?? null;
  const ownVideo = () => poster.current.querySelector(":scope > video");
  useEffect(() => {
    if (leads && ownVideo()) ownVideo().currentTime = 0;
  }, [leads]);
  useEffect(() => {
    const video = ownVideo();
    if (!video) return;
    video.playbackRate = 1;
    if (leads && !held) video.play().catch(() => {});
    else video.pause();
    if (held === "worst" && worst !== null) video.currentTime = (worst + 0.5) / job.output.fps;
  }, [leads, held]);
  const status = job?.output?.flag ?? row.status;
  const marks = [pending ? "not_stored" : decision, status !== "succeeded" && status].filter(Boolean);
  const button = (verb, label) => html`
    <button aria-pressed=${decision === `${verb}ed`} onClickCapture=${ignoreSecondClick} onClick=${() => decide(verb)}>${label}</button>
  `;
  const toWorst = html`<button class="plain" aria-pressed=${held === "worst"} onClick=${() => hold("worst")}>Worst frame ${worst}</button>`;
  const name = `Output ${row.output_index}`;
  return html`
    <figure
      class="clip ${role || ""}"
      data-job=${row.job_id}
      data-decision=${decision}
      aria-current=${leads}
      onClick=${choose}
      onfocusin=${choose}
    >
      <div ref=${poster} class="poster ${row.status}" style=${clipShape(job)} onPointerMove=${moveWipe}>
        ${job?.output && html`<${Output} job=${job} ...${STILL} autoplay=${leads && !held} />`}
        ${role && job?.output && inputsOf(job).includes(wipe) && html`<${Wipe} job=${job} name=${wipe} />`}
        ${job?.output && html`<${CameraNames} job=${job} scores=${row.scores} />`}
      </div>
      <div class="marks">${marks.map((mark) => html`<${Badge} status=${mark} />`)}</div>
      <figcaption>
        <span>
          ${job ? html`<a href=${jobLink(job.id)}>${name}</a>` : name}
          ${worst !== null && toWorst}
        </span>
        ${withoutCameras(Object.keys(row.scores)).map((name) => html`<${Score} name=${name} verdict=${row.scores[name]} />`)}
        ${reason && decision !== "accepted" && html`<small>${reason.message}</small>`}
        ${job?.warnings.map((warning) => html`<small class="warning lines" title=${warning}>${warning}</small>`)}
        ${job?.output && !caller.read_only && html`<div class="tools">${button("reject", "Reject")}${button("accept", "Accept")}</div>`}
      </figcaption>
    </figure>
  `;
}

const Wipe = ({ job, name }) => html`
  <div class="wipe follows"><${InputPreview} job=${job} name=${name} /><b>${inputLabel(name)}</b></div>
`;

function moveWipe({ currentTarget: poster, clientX }) {
  const { left, width } = poster.getBoundingClientRect();
  poster.closest(".take").style.setProperty("--wipe", `${(100 * (clientX - left)) / width}%`);
}

function Score({ name, verdict: { score, answer, label, model, question } }) {
  const origin = label === "measured" ? "" : `${answer ?? ""} (${[label, model].filter(Boolean).join(" by ")})`;
  return html`
    <span class="score" title=${question}>${name === "default" ? "score" : name}<b>${amount(score)}</b></span>
    ${origin && html`<small class="lines">${origin}</small>`}
  `;
}
