// The frame around the views: signing in, navigation, and which view an address names.
import { caller, events, get, isOutage, key, session, useEvent } from "./api.js";
import { html, render, useEffect, useState } from "./html.js";
import { link, useRoute } from "./navigation.js";
import { Notices } from "./notices.js";
import { Notice, Trouble, withCode } from "./parts.js";
import { discardUnsent, hasUnsent, resumeDecisions } from "./review/decisions.js";
import { Batch, Batches } from "./views/batches.js";
import { Job } from "./views/job.js";
import { Jobs } from "./views/jobs.js";
import { Overview } from "./views/overview.js";
import { Try } from "./views/try.js";
import { Workers } from "./views/workers.js";

const PLACES = {
  overview: { name: "Overview", All: Overview, icon: "M4 20V11M10 20V4M16 20v-7M21 20H3" },
  jobs: { name: "Jobs", All: Jobs, One: Job, icon: "M3 5h18v14H3zM10 9.5v5l4.5-2.5z" },
  batches: { name: "Batches", All: Batches, One: Batch, icon: "m12 4 9 5-9 5-9-5zM3 14.5l9 5 9-5" },
  workers: { name: "Workers", All: Workers, icon: "M3 4h18v6H3zM3 14h18v6H3zM7 7h.01M7 17h.01" },
  try: {
    name: "Try a prompt",
    All: Try,
    icon: "m12 3 2.3 6.7L21 12l-6.7 2.3L12 21l-2.3-6.7L3 12l6.7-2.3z",
  },
};

/** The places that the caller's key can use. The first is where it starts. */
function placesOfCaller() {
  const places = caller.admin ? Object.keys(PLACES) : ["batches", "jobs", "try"];
  return places.filter((place) => place !== "try" || !caller.read_only);
}

const Logo = () =>
  html`<span class="logo"><img src="dashboard/static/logo.svg" alt="" />reelq</span>`;

function Dashboard() {
  const { place: asked, id, params } = useRoute();
  const places = placesOfCaller();
  const place = places.includes(asked) ? asked : places[0];
  const { name, All, One } = PLACES[place];
  useEffect(() => void (document.title = `${name} · reelq`), [name]);
  const needed = asked === "try" ? "a key that is not read-only" : "an admin key";
  const isClosed = asked !== place && Object.hasOwn(PLACES, asked);
  return html`
    <aside>
      <${Logo} />
      <nav aria-label="Sections">
        ${places.map(
          (section) => html`
            <a href=${link(section)} aria-current=${section === place}>
              <svg viewBox="0 0 24 24" aria-hidden="true"><path d=${PLACES[section].icon} /></svg>${PLACES[section].name}
            </a>
          `,
        )}
      </nav>
      <footer>
        <${SignedIn} />
        <a href="docs">API reference</a>
        ${key.get() && html`<button class="plain" onClick=${signOut}>Sign out</button>`}
      </footer>
    </aside>
    <main key=${`${place}/${id}`}>
      <${Notices} />
      ${isClosed && html`<${Notice} kind="flagged">${PLACES[asked].name} needs ${needed}.<//>`}
      <${(id && !isClosed && One) || All} id=${id} params=${params} />
    </main>
  `;
}

function SignedIn() {
  if (!caller.key_id) return html`<span class="caller">This server has no keys</span>`;
  const kind = [caller.read_only && "read-only", caller.admin ? "admin" : "tenant"].filter(Boolean).join(" ");
  return html`<span class="caller" title=${`Key ${caller.key_id}`}><strong>${caller.tenant}</strong> ${kind} key</span>`;
}

function signOut() {
  if (hasUnsent() && !confirm("Some of your decisions are not stored yet. Sign out and lose them?")) return;
  discardUnsent();
  sessionStorage.clear();
  history.replaceState(null, "", location.pathname);
  location.reload();
}

function SignIn({ refusal, onKey }) {
  const [tries, setTries] = useState(0);
  const [mistake, setMistake] = useState();
  async function submit(event) {
    event.preventDefault();
    const typed = new FormData(event.target).get("key").trim();
    if (!/^[ -~]+$/.test(typed)) return setMistake(typed ? "A key has only ASCII characters" : "Enter your key");
    key.set(typed);
    setMistake((await onKey())?.message);
    setTries(tries + 1);
  }
  const message = mistake ?? (key.get() && refusal.message);
  return html`
    <form class="card sign-in" onSubmit=${submit}>
      <${Logo} />
      <label>API key<input name="key" type="password" autofocus autocomplete="current-password" /></label>
      ${message && html`<${Notice} kind="failed">${withCode(message)}${tries > 1 && ` (tried ${tries} times)`}<//>`}
      <button class="primary">Sign in</button>
      <small>A tenant's key shows its own work, and an admin key all. It stays in this tab.</small>
    </form>
  `;
}

function App() {
  const [{ admitted, refusal, outage }, setState] = useState({});
  useEvent(events, "refused", (event) => setState({ refusal: event.detail }));
  /** Asks whose key this is, and returns the error if that fails. */
  async function knock() {
    try {
      Object.assign(caller, await get("dashboard/caller"));
    } catch (error) {
      if (error.status === 403) setState({ refusal: error });
      return error;
    }
    if (session.get("key id") !== caller.key_id) session.forget();
    session.set("key id", caller.key_id);
    resumeDecisions();
    setState({ admitted: true });
  }
  async function open() {
    const error = await knock();
    if (!error || !isOutage(error)) return;
    setState({ outage: error });
    setTimeout(open, 3000);
  }
  useEffect(() => void open(), []);
  if (refusal) return html`<${SignIn} refusal=${refusal} onKey=${knock} />`;
  if (outage) return html`<div class="card sign-in"><${Logo} /><${Trouble} error=${outage} /><small>Trying again…</small></div>`;
  return admitted && html`<${Dashboard} />`;
}

render(html`<${App} />`, document.getElementById("app"));
