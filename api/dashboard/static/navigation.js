// The address, such as `#/jobs/ID?status=failed`, and the controls that change it.
import { query, session, useEvent } from "./api.js";
import { words } from "./format.js";
import { html, useLayoutEffect, useRef, useState } from "./html.js";

/** Sorts the parameters, so that the same filters always give the same address. */
export function link(place, params = {}) {
  const sorted = Object.entries(params).sort(([a], [b]) => b.localeCompare(a));
  return `#/${place}${query(Object.fromEntries(sorted))}`;
}

/** Reads the present address. Ids and names in it need no unescaping. */
export function here() {
  const [, path = "", search] = location.hash.match(/^#\/([^?]*)\??(.*)/) ?? [];
  const [place, id] = path.split("/");
  const params = Object.fromEntries(new URLSearchParams(search));
  return { path, place, id, params, address: link(path, params) };
}

/** The present address with these parameters changed. Any change leads back to the first page. */
export const amended = (changes) => link(here().path, { ...here().params, cursor: null, ...changes });
export const amend = (changes) => (location.hash = amended(changes));

/** A list as it was last seen, with its filters and page. */
export const lastList = (place) => session.get(`list ${place}`) ?? link(place);

/** The parts of the address. Going back returns to where the page was scrolled. */
export function useRoute() {
  const [route, setRoute] = useState(here);
  useEvent(window, "hashchange", () => {
    const next = here();
    const returning = history.state || (route.id && next.address === lastList(route.place));
    const staying = next.path === route.path && next.params.cursor === route.params.cursor;
    session.set(`scroll ${route.address}`, scrollY);
    setRoute({ ...next, top: staying ? scrollY : returning && session.get(`scroll ${next.address}`) });
  });
  useLayoutEffect(() => {
    history.scrollRestoration = "manual";
    history.replaceState("visited", "");
    if (!route.id) session.set(`list ${route.place}`, route.address);
    // The page is still loading, and would be too short to scroll so far.
    document.body.style.minHeight = `calc(${route.top || 0}px + 100vh)`;
    scrollTo(0, route.top || 0);
  }, [route]);
  return route;
}

/** Links that set one parameter of the address; `options` maps its values to their names. */
export function Tabs({ name, options, chosen = "" }) {
  // The click also ends the typing in a filter, which changes the address before this is redrawn.
  const tab = ([value, label]) => html`
    <a
      href=${amended({ [name]: value })}
      onClick=${({ target }) => (target.href = amended({ [name]: value }))}
      aria-current=${value === chosen}
      >${label}</a
    >
  `;
  return html`<nav class="tabs scrolls" aria-label=${words(name)}>${Object.entries(options).map(tab)}</nav>`;
}

/** A field for one parameter of the address. With `options` it is a menu. */
export function Filter({ name, label, options }) {
  const field = useRef();
  const value = here().params[name] ?? "";
  useLayoutEffect(() => void (field.current.value = value), [value]);
  const onChange = ({ target }) => amend({ [name]: target.value.trim() });
  const shared = { ref: field, name, onChange, onKeyDown: leaveOnEscape, "aria-label": label };
  return options
    ? html`<select ...${shared}><${Options} of=${options} /></select>`
    : html`<input ...${shared} placeholder=${label} />`;
}

const leaveOnEscape = ({ key, target }) => key === "Escape" && target.blur();

export const Options = ({ of }) =>
  Object.entries(of).map(([value, label]) => html`<option key=${value} value=${value}>${label}</option>`);

/** The addresses of the pages around this one. Cursors lead only forwards, so the way back is stored. */
export function neighbours(next) {
  const { address } = here();
  const following = next && amended({ cursor: next });
  if (following) session.set(`before ${following}`, address);
  return { previous: session.get(`before ${address}`), following };
}

export function Pager({ next }) {
  const { previous, following } = neighbours(next);
  const links = { "First page": here().params.cursor && amended({}), "Previous page": previous, "Next page": following };
  const button = ([label, to]) => to && html`<a key=${label} class="button" href=${to}>${label}</a>`;
  return html`<div class="pager">${Object.entries(links).map(button)}</div>`;
}
