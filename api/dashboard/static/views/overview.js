// The window's figures: tiles, charts, and who used what.
import { caller, query, usePolled } from "../api.js";
import { Chart } from "../chart.js";
import { Gallery } from "../clips.js";
import { amount, compact, count, duration, money, percent, plural, words } from "../format.js";
import { html, useRef } from "../html.js";
import { Tabs, link } from "../navigation.js";
import { Card, Empty, Loaded, Notice, OVERLAP, Page, Table, Tile } from "../parts.js";

const WINDOWS = { "15m": "15 min", "1h": "1 h", "24h": "24 h", "7d": "7 d", "30d": "30 d" };
const DIMENSIONS = { tenant: "Tenant", pool: "Pool", layout: "Layout", batch: "Batch" };
const NAMELESS = { tenant: "Idle", layout: "Not started", batch: "Single jobs and idle" };
const OUTCOMES = ["succeeded", "flagged", "failed", "cancelled"];

const labelOf = (kind) => (kind === "flagged" ? "Blank or frozen" : words(kind));
const seriesOf = (field, kinds) =>
  kinds.map((kind) => ({ kind, label: labelOf(kind), value: (point) => point[field][kind] }));
const JOBS = seriesOf("jobs", OUTCOMES);
const GPU = seriesOf("gpu_seconds", [
  "succeeded",
  "running",
  "failed",
  "cancelled",
  "handed_back",
  "idle",
]);
const LATENCY = [
  { kind: "running", label: "p50", value: (point) => point.latency.total?.p50 },
  { kind: "tail", label: "p95", value: (point) => point.latency.total?.p95 },
  { kind: "queued", label: "Wait, p50", value: (point) => point.latency.queued?.p50 },
];
const THROUGHPUT = [
  {
    kind: "succeeded",
    label: "Per node-hour",
    value: (point) => point.video_seconds_per_node_hour,
  },
];

const timeUnit = (most) => (most < 1 ? 0.001 : most < 500 ? 1 : most < 3600 ? 60 : 3600);
const busyShare = ({ idle, total }) => (total ? 1 - idle / total : null);

export function Overview({ params }) {
  const window = Object.hasOwn(WINDOWS, params.window) ? params.window : "1h";
  const by = Object.hasOwn(DIMENSIONS, params.by) ? params.by : "tenant";
  const polled = usePolled(`admin/stats${query({ window, group_by: by })}`, 3);
  // Another grouping changes only the table, so the rest stays while it loads.
  const latest = useRef();
  if (polled.data) latest.current = { window, data: polled.data };
  const stats = { error: polled.error, data: latest.current?.window === window && latest.current.data };
  const fleet = usePolled("admin/workers", 3).data;
  const clips = usePolled("jobs?status=succeeded&limit=10", 5).data?.data.filter((job) => job.output);
  const tabs = (name, options, chosen) => html`<${Tabs} ...${{ name, options, chosen }} />`;
  return html`
    <${Page} title="Overview" tools=${tabs("window", WINDOWS, window)}>
      ${
        fleet?.data.length === 0 &&
        !fleet.unserved.length &&
        html`<${Notice} kind="flagged">
        No worker is running, so jobs wait. Start one with <code>reelq worker MODEL</code>.
      <//>`
      }
      <${Loaded} from=${stats}>
        ${(stats) => html`
          <${Period} stats=${stats} />
          <${Tiles} stats=${stats} />
          ${clips && html`<${Latest} clips=${clips} />`}
          <div class="columns">
            <${Chart} title="Jobs" stats=${stats} series=${JOBS} show=${compact} />
            <${Chart} title="GPU time" stats=${stats} series=${GPU} show=${duration} unit=${timeUnit} />
            <${Chart} title="Latency" stats=${stats} series=${LATENCY} show=${duration} unit=${timeUnit} lines />
            <${Chart} title="Video-seconds per node-hour" stats=${stats} series=${THROUGHPUT} show=${compact} />
          </div>
          <${Card} title="Usage" aside=${tabs("by", DIMENSIONS, by)} flush>
            ${polled.data ? html`<${Usage} stats=${stats} by=${by} />` : html`<p class="loading">Loading…</p>`}
          <//>
          <div class="columns">
            <${Card} title="Latency by stage" flush note=${stats.latency.total && OVERLAP}><${Stages} latency=${stats.latency} /><//>
            <${Card} title="Failures" flush><${Failures} failures=${stats.failures} /><//>
          </div>
        `}
      <//>
    <//>
  `;
}

/** The API widens a window to whole steps, and its days are those of UTC. */
function Period({ stats: { since, step } }) {
  const inDays = ["day", "month"].includes(step);
  const style = { dateStyle: "medium", timeStyle: "short", timeZone: inDays ? "UTC" : undefined };
  const start = new Date(since).toLocaleString([], style);
  return html`<small class="period">From ${start}${inDays && " UTC"} until now, by ${step}</small>`;
}

function Tiles({ stats }) {
  const { depth, latency, gpu_seconds: gpu } = stats;
  const queue = [
    `${count(depth.running)} running`,
    depth.queued > 0 && `oldest ${duration(Math.ceil(depth.oldest_wait_seconds))}`,
    depth.paused > 0 && `${count(depth.paused)} paused`,
  ];
  const price = html`at ${money(stats.node_price)} a node-hour<br />${money(stats.cost_per_video_second)} a video-second`;
  return html`
    <div class="tiles">
      <${Tile} label="Queued now" value=${count(depth.queued)}>${queue.filter(Boolean).join(" · ")}<//>
      <${Tile} label="Median latency" value=${duration(latency.total?.p50)}>
        ${latency.total ? `p95 ${duration(latency.total.p95)}` : "From submission to result"}
      <//>
      <${Tile} label="Throughput" value=${amount(stats.video_seconds_per_node_hour)}>
        video-s per node-hour
      <//>
      <${Tile} label="GPUs busy" value=${percent(busyShare(gpu))}>
        of ${duration(gpu.total)} of GPU time
      <//>
      <${Tile} label="Cost" value=${money(stats.cost)}>
        ${stats.cost === null ? "Set REELQ_NODE_PRICE" : price}
      <//>
    </div>
  `;
}

function Latest({ clips }) {
  if (!clips.length) {
    return html`
      <${Card}>
        <${Empty} title="No clips yet">
          ${!caller.read_only && html`<a href=${link("try")}>Try a prompt</a>, or queue a file of them with <code>reelq submit</code>.`}
        <//>
      <//>
    `;
  }
  const all = html`<a href=${link("jobs", { status: "succeeded" })}>See all</a>`;
  return html`<${Card} title="Latest clips" aside=${all}><${Gallery} jobs=${clips} /><//>`;
}

function Usage({ stats, by }) {
  if (!stats.groups.length) return html`<${Empty}>Nothing ran in this window.<//>`;
  const wasted = ({ failed, cancelled, handed_back }) => failed + cancelled + handed_back;
  const columns = {
    [DIMENSIONS[by]]: ({ name, tenant }) =>
      name
        ? html`<span class="wraps name">${name} <small>${tenant}</small></span>`
        : html`<span class="quiet">${NAMELESS[by]}</span>`,
    Queued: (group) => count(group.depth.queued),
    ...Object.fromEntries(OUTCOMES.map((kind) => [labelOf(kind), (group) => count(group.jobs[kind])])),
    p50: (group) => duration(group.latency.total?.p50),
    p95: (group) => duration(group.latency.total?.p95),
    Video: (group) => duration(group.video_seconds),
    "GPU time": (group) => duration(group.gpu_seconds.total),
    "Of it wasted": (group) => duration(wasted(group.gpu_seconds)),
    Cost: (group) => money(group.cost),
  };
  const rows = stats.groups.toSorted((a, b) => !a.name - !b.name);
  const more = stats.groups_left_out;
  return html`
    <div class="usage"><${Table} columns=${columns} rows=${rows} /></div>
    ${more > 0 && html`<${Empty}>And ${plural(more, "smaller group")}.<//>`}
  `;
}

function Stages({ latency }) {
  if (!latency.total) return html`<${Empty}>No job succeeded in this window.<//>`;
  const at = (percentile) => (stage) => duration(latency[stage][percentile]);
  const columns = { Stage: words, p50: at("p50"), p95: at("p95"), p99: at("p99") };
  return html`<${Table} columns=${columns} rows=${Object.keys(latency)} />`;
}

function Failures({ failures }) {
  if (!failures.length) return html`<${Empty}>Nothing failed in this window.<//>`;
  const columns = {
    Code: ({ code }) => html`<code>${code}</code>`,
    Attempts: ({ attempts }) => count(attempts),
    Jobs: ({ code, jobs }) =>
      jobs && html`<a href=${link("jobs", { status: "failed", error_code: code })}>${count(jobs)}</a>`,
  };
  return html`<${Table} columns=${columns} rows=${failures} />`;
}
