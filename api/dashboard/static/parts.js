// The small pieces that every view is made of.
import { words } from "./format.js";
import { html, useLayoutEffect, useRef, useState } from "./html.js";
import { lastList } from "./navigation.js";

/** The states whose names do not explain themselves. */
export const MEANINGS = {
  blank: "The clip is one flat colour",
  frozen: "Nothing moves in the clip",
  flagged: "The clip is blank or frozen",
  draining: "The worker finishes its jobs, and takes no new ones",
  drained: "The worker takes no jobs until it is resumed, and is safe to stop",
  silent: "The worker has missed its reports, and may have died. If it stays silent, it is listed as lost",
  preempted: "The job is paused while an interactive one runs, and then goes on",
  not_stored: "The server does not have this decision yet",
  handed_back: "The job went back to the queue, without using up an attempt",
};
export const OVERLAP = "Decode and encode run at the same time, so the stages do not add up to the total.";

export const Page = ({ title, back, tools, children }) => html`
  <header class="page">
    <div>
      ${back && html`<a class="back" href=${lastList(back)}>← ${words(back)}</a>`}
      <h1>${title}</h1>
    </div>
    <div class="tools">${tools}</div>
  </header>
  ${children}
`;

export const Card = ({ title, aside, flush, note, children }) => html`
  <section class="card ${flush ? "flush" : ""}">
    ${title && html`<header><h2>${title}</h2>${aside}</header>`} ${children}
    ${note && html`<footer><small>${note}</small></footer>`}
  </section>
`;

/** Shows `children(data)` of a poll once there is some, under its error if it has one. */
export const Loaded = ({ from: { data, error }, children: show }) => html`
  <${Trouble} error=${error} />
  ${data ? show(data) : !error && html`<p class="loading">Loading…</p>`}
`;

/** An error that stays in sight while the page scrolls. */
export const Trouble = ({ error }) =>
  error && html`<div class="trouble"><${Notice} kind="failed">${withCode(error.message)}<//></div>`;

/** Stands in for a part of a page that could not be read. */
export const Missing = ({ what, error }) =>
  html`<${Notice} kind="flagged missing">The ${what} could not be read. ${withCode(error.message)}<//>`;

/** Shows as code the commands that the API's messages put between backticks. */
export const withCode = (message) =>
  message.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

export const Notice = ({ kind, children }) =>
  html`<p class="notice ${kind}" role=${kind === "failed" ? "alert" : "note"}>${children}</p>`;

export const Empty = ({ title, children }) => html`
  <div class="empty"><strong>${title}</strong><p>${children}</p></div>
`;

export const Badge = ({ status }) =>
  html`<span class="badge ${status}" title=${MEANINGS[status]}>${words(status)}</span>`;

export const Tile = ({ label, value, children }) => html`
  <div class="tile"><span>${label}</span><strong>${value}</strong><small>${children}</small></div>
`;

/** One bar of coloured `parts`, which maps a status or stage to its share of `total`. */
export const Bar = ({ parts, total, label }) => html`
  <div class="bar" role="img" aria-label=${label}>
    ${Object.entries(parts).map(
      ([kind, size]) =>
        html`<i class=${kind} style=${{ width: `${(100 * size) / total || 0}%` }} />`,
    )}
  </div>
`;

export function Steps({ progress: { step, steps } }) {
  const label = step === steps ? "Decoding" : `Step ${step} of ${steps ?? "?"}`;
  return html`
    <div class="steps">
      <${Bar} parts=${{ running: step }} total=${steps + 1} label=${label} /><small>${label}</small>
    </div>
  `;
}

/** `columns` maps each heading to what shows a row's cell. Those from `figures` on are numbers. */
export function Table({ columns, rows, figures = 1 }) {
  const align = (index) => (index >= figures ? "figure" : "");
  const cells = (row) =>
    Object.values(columns).map((show, index) => html`<td class=${align(index)}>${show(row)}</td>`);
  return html`
    <div class="scrolls">
      <table>
        <thead>
          <tr>${Object.keys(columns).map((name, i) => html`<th class=${align(i)}>${name}</th>`)}</tr>
        </thead>
        <tbody>${rows.map((row) => html`<tr>${cells(row)}</tr>`)}</tbody>
      </table>
    </div>
  `;
}

export const Facts = ({ of }) => html`
  <dl>
    ${Object.entries(of).map(([name, value]) => value && html`<dt>${name}</dt><dd>${value}</dd>`)}
  </dl>
`;

/** Returns a ref, and the `width` and `height` of its element. */
export function useSize() {
  const element = useRef();
  const [size, setSize] = useState({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => setSize(entry.contentRect));
    observer.observe(element.current);
    return () => observer.disconnect();
  }, []);
  return [element, size];
}
