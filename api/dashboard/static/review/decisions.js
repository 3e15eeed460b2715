// Rejections and acceptances on their way to the server. Each is listed, on every page, until it is stored.
import { caller, events, get, isOutage, path, session, useEvent } from "../api.js";
import { html, useState } from "../html.js";
import { Notice } from "../parts.js";

const RETRY_MS = 3000;
const LATE_MS = 2000;

let unsent = [];
let isSending = false;
const stored = new Map();

/** What a decision acts on: a clip, or the same output of all cameras of a group. */
export const unitOf = (batch, row) =>
  row.group ? JSON.stringify([batch.tenant, batch.name, row.group, row.output_index]) : row.job_id;

export const hasUnsent = () => unsent.length > 0;
export const discardUnsent = () => drop(unsent);

/** Takes up the decisions that the caller's tenant had left unsent in this tab. */
export function resumeDecisions() {
  unsent = (session.get(`unsent ${caller.tenant}`) ?? []).map((decision) => ({ ...decision, isLate: true }));
  retry(unsent);
}

export function decide(batch, row, verb) {
  const decision = {
    unit: unitOf(batch, row),
    url: path`batches/${batch.name}/${verb}?tenant=${batch.tenant}`,
    jobId: row.job_id,
    label: `Output ${row.output_index} of ${row.group ?? row.id}`,
    batch: batch.name,
    outcome: `${verb}ed`,
  };
  unsent = [...unsent.filter(({ unit }) => unit !== decision.unit), decision];
  setTimeout(() => mark(decision, { isLate: true }), LATE_MS);
  retry([decision]);
}

/** Returns a function that gives a row's `decision` on the server, and any that is `pending`. */
export function useDecisions(batch, askedAt) {
  useRedraw();
  return (row) => {
    const unit = unitOf(batch, row);
    const own = stored.get(unit);
    // Rows that were asked for after a decision was stored know better, as others may have changed it.
    const decision = own?.at > askedAt ? own.outcome : row.decision;
    return { decision, pending: unsent.find((other) => other.unit === unit) };
  };
}

export function Unsent() {
  useRedraw();
  useEvent(window, "beforeunload", (event) => hasUnsent() && event.preventDefault());
  const listed = unsent.filter(({ error, isLate }) => error || isLate);
  if (!listed.length) return null;
  const line = ({ label, batch, outcome, error }) =>
    html`<span class="unsent">${label} was not ${outcome} yet, in batch ${batch}. ${error ?? "It is being sent"}</span>`;
  return html`
    <${Notice} kind="failed">
      ${listed.map(line)}
      <span class="tools">
        <button onClick=${() => retry(listed)}>Send now</button>
        <button onClick=${() => drop(listed)}>Discard</button>
      </span>
    <//>
  `;
}

/** Sends the decisions that are due, one after another, so that they arrive in order. */
async function retry(decisions) {
  for (const decision of decisions) decision.isDue = true;
  announce();
  if (isSending) return;
  isSending = true;
  for (let next; (next = unsent.find(({ isDue }) => isDue)); ) await send(next);
  isSending = false;
}

async function send(decision) {
  decision.isDue = false;
  try {
    const body = JSON.stringify({ clips: [{ job_id: decision.jobId }] });
    const { changed, unchanged } = await get(decision.url, { method: "POST", body });
    if (!changed && !unchanged) return mark(decision, { error: "Its row has no clip now" });
    stored.set(decision.unit, { outcome: decision.outcome, at: performance.now() });
    drop([decision]);
  } catch (error) {
    mark(decision, { error: error.message });
    if (isOutage(error)) setTimeout(() => retry([decision]), RETRY_MS);
  }
}

function mark(decision, changes) {
  Object.assign(decision, changes);
  announce();
}

function drop(decisions) {
  unsent = unsent.filter((decision) => !decisions.includes(decision));
  announce();
}

function announce() {
  session.set(`unsent ${caller.tenant}`, unsent);
  events.dispatchEvent(new Event("decided"));
}

function useRedraw() {
  const [, redraw] = useState();
  useEvent(events, "decided", () => redraw({}));
}
