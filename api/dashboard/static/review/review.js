// The review of a batch: its filters, its order, and a page of its clips.
import { caller, path, query, session, usePolled } from "../api.js";
import { withoutCameras } from "../cameras.js";
import { named, plural } from "../format.js";
import { html, useState } from "../html.js";
import { Filter, Pager, Tabs } from "../navigation.js";
import { Card, Empty, Loaded, Notice } from "../parts.js";
import { inputLabel, inputsOf } from "../previews.js";
import { Takes } from "./takes.js";
import { readWhere } from "./where.js";

const CLIPS_A_PAGE = 32;
const HOUR = 3600;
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
const ORDERS = { "": "As submitted", score: "Lowest first", "-score": "Highest first" };

export function Review({ batch, params }) {
  const { status, where, id, sort, cursor } = params;
  const scores = withoutCameras(batch.scores);
  const score = params.score ?? (scores.includes("default") ? "default" : scores[0]);
  const [score_at_least, score_below] = [params.score_at_least, params.score_below].map((typed) => typed?.replace(",", "."));
  const rowsUrl = (values) => path`batches/${batch.name}/rows` + query({ tenant: batch.tenant, limit: CLIPS_A_PAGE, ...values });
  const sample = usePolled(where && rowsUrl({}), HOUR);
  const isSampled = !where || sample.data || sample.error;
  const { pairs, mistake } = readWhere(where ?? "", sample.data?.data ?? []);
  const url = rowsUrl({
    ...{ id, score_at_least, score_below, sort, cursor, where: pairs, grouped: true, count: true },
    status: status ?? (id ? null : WITH_CLIPS),
    score: (sort || score_at_least || score_below) && score,
  });
  const page = usePolled(isSampled && !mistake && url);
  const { wipe, nextWipe, chooser } = useWipe(page.data?.data ?? []);
  function rank(row) {
    const verdict = sort && row.scores[score];
    if (!verdict) return Number.MAX_VALUE;
    return sort === "score" ? verdict.score : -verdict.score;
  }
  const isFiltered = where || id || score_at_least || score_below;
  const matching = page.data && plural(page.data.count, !status || WITH_CLIPS.includes(status) ? "clip" : "row");
  const empty = isFiltered ? "No row matches." : status ? "There are none." : "The batch has no clip to show.";
  const show = (found) =>
    found.data.length
      ? html`<${Takes} key=${url} page=${found} askedAt=${page.askedAt} ...${{ batch, rank, wipe, nextWipe }} />`
      : html`<${Empty}>${empty}<//>`;
  return html`
    <${Card} title="Clips" aside=${html`<${Tabs} name="status" options=${TABS} chosen=${status} />`}>
      <div class="stack review">
        <div class="filters">
          <${Filter} name="id" label="Row id" /><${Filter} name="where" label="column=value" />
          ${score && html`<${Filter} name="score_at_least" label="Score from" /><${Filter} name="score_below" label="Score below" />`}
          <strong class="count" role="status">${matching}</strong>
        </div>
        <div class="filters">
          ${score && html`<${Tabs} name="score" options=${named(scores, String)} chosen=${score} />`}
          ${score && html`<${Tabs} name="sort" options=${ORDERS} chosen=${sort} />`}
          ${chooser}<${Keys} hasInputs=${!!chooser} hasDrift=${scores.includes("fidelity")} />
        </div>
        ${mistake ? html`<${Notice} kind="failed">${mistake}<//>` : html`<${Loaded} from=${page}>${show}<//>`}
      </div>
    <//>
    <${Pager} next=${page.data?.next_cursor} />
  `;
}

/** Which input lies over the chosen clip, if any. The choice lasts from one page to the next. */
function useWipe(rows) {
  const [wanted, setWanted] = useState(() => session.get("wipe"));
  const names = ["", ...new Set(rows.flatMap((row) => inputsOf(row.job)))];
  const wipe = names.includes(wanted) ? wanted : "";
  const choose = (name) => setWanted(session.set("wipe", name));
  const button = (name) => html`
    <button aria-current=${name === wipe} onClick=${() => choose(name)}>${name ? `Wipe: ${inputLabel(name)}` : "Side by side"}</button>
  `;
  const chooser = names.length > 1 && html`<div class="tabs scrolls" role="group" aria-label="Compare">${names.map(button)}</div>`;
  return { wipe, chooser, nextWipe: () => choose(names[names.indexOf(wipe) + 1] ?? "") };
}

function Keys({ hasInputs, hasDrift }) {
  const uses = {
    "← →": "clip",
    "↑ ↓": "row",
    Space: "pause",
    W: hasInputs && "wipe",
    F: hasDrift && "worst frame",
    ...(!caller.read_only && { X: "reject", A: "accept" }),
  };
  const hint = ([key, use]) => use && html`<span><kbd>${key}</kbd> ${use}</span>`;
  return html`<small class="keys">${Object.entries(uses).map(hint)}</small>`;
}
