// The small pieces that every view is made of.
import { post, query } from "./api.js";
import { words } from "./format.js";
import { html, useState } from "./html.js";

export const link = (place, params = {}) => `#/${place}${query(params)}`;
export const go = (place, params) => (location.hash = link(place, params));

export const Page = ({ title, back, tools, children }) => html`
  <header class="page">
    <div>
      ${back && html`<a class="back" href=${link(back)}>← ${words(back)}</a>`}
      <h1>${title}</h1>
    </div>
    <div class="tools">${tools}</div>
  </header>
  ${children}
`;

export const Card = ({ title, aside, flush, children }) => html`
  <section class="card ${flush ? "flush" : ""}">
    ${title && html`<header><h2>${title}</h2>${aside}</header>`} ${children}
  </section>
`;

/** Shows `children(data)` of a poll once there is some, under its error if it has one. */
export const Loaded = ({ from: { data, error }, children: show }) => html`
  ${error && html`<${Notice} kind="failed">${error.message}<//>`}
  ${data ? show(data) : !error && html`<p class="loading">Loading…</p>`}
`;

export const Notice = ({ kind, children }) =>
  html`<p class="notice ${kind}" role=${kind === "failed" ? "alert" : "note"}>${children}</p>`;

export const Empty = ({ title, children }) => html`
  <div class="empty"><strong>${title}</strong><p>${children}</p></div>
`;

export const Badge = ({ status }) => html`<span class="badge ${status}">${words(status)}</span>`;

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

/** Links that set one parameter of the address; `options` maps its values to their names. */
export const Tabs = ({ place, params, name, options, chosen }) => html`
  <nav class="tabs" aria-label=${words(name)}>
    ${Object.entries(options).map(
      ([value, label]) => html`
        <a
          href=${link(place, { ...params, [name]: value, cursor: null })}
          aria-current=${value === chosen}
          >${label}</a
        >
      `,
    )}
  </nav>
`;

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

export function Pager({ place, params, next }) {
  const to = (cursor, label) =>
    html`<a class="button" href=${link(place, { ...params, cursor })}>${label}</a>`;
  const links = [params.cursor && to(null, "First page"), next && to(next, "Next page")];
  return html`<div class="pager">${links}</div>`;
}

/** A button that posts to `url`, after asking `question` if there is one. */
export function Action({ url, question, then, children }) {
  const [state, setState] = useState({});
  async function act() {
    if (question && !confirm(question)) return;
    setState({ busy: true });
    try {
      const answer = await post(url);
      setState({});
      then?.(answer);
    } catch (error) {
      setState({ error });
    }
  }
  return html`
    ${state.error && html`<small class="refusal" role="alert">${state.error.message}</small>`}
    <button disabled=${state.busy} onClick=${act}>${children}</button>
  `;
}
