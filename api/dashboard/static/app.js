// The frame around the views: signing in, navigation, and which view an address names.
import { events, get, key, useEvent, usePolled } from "./api.js";
import { html, render, useEffect, useState } from "./html.js";
import { Notice, link } from "./parts.js";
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

const Logo = () =>
  html`<span class="logo"><img src="dashboard/static/logo.svg" alt="" />reelq</span>`;

/** Of an address such as `#/jobs/ID?status=failed`. Ids and names need no escaping. */
function route() {
  const [, place, id, search] = location.hash.match(/^#\/([^/?]*)\/?([^?]*)\??(.*)/) ?? [];
  const params = Object.fromEntries(new URLSearchParams(search));
  return { place: Object.hasOwn(PLACES, place) ? place : "overview", id, params };
}

/** The API's messages put commands between backticks. */
const Unserved = ({ message }) => html`
  <${Notice} kind="flagged unserved">
    ${message.split("`").map((part, index) => (index % 2 ? html`<code>${part}</code>` : part))}.${" "}
    <a href=${link("workers")}>See why</a>
  <//>
`;

function Dashboard() {
  const [{ place, id, params }, setRoute] = useState(route);
  useEvent(window, "hashchange", () => setRoute(route()));
  const { name, All, One } = PLACES[place];
  const unserved = usePolled("admin/workers", 3).data?.unserved ?? [];
  useEffect(() => {
    document.title = `${name} · reelq`;
    scrollTo(0, 0);
  }, [place, id, params.cursor]);
  const signOut = () => {
    key.forget();
    location.reload();
  };
  return html`
    <aside>
      <${Logo} />
      <nav aria-label="Sections">
        ${Object.entries(PLACES).map(
          ([each, { name, icon }]) => html`
            <a href=${link(each)} aria-current=${each === place}>
              <svg viewBox="0 0 24 24" aria-hidden="true"><path d=${icon} /></svg>${name}
            </a>
          `,
        )}
      </nav>
      <footer>
        <a href="docs">API reference</a>
        ${key.get() && html`<button class="plain" onClick=${signOut}>Sign out</button>`}
      </footer>
    </aside>
    <main key=${`${place}/${id}`}>
      ${unserved.map((each) => html`<${Unserved} key=${each.pool} message=${each.message} />`)}
      <${(id && One) || All} id=${id} params=${params} />
    </main>
  `;
}

function SignIn({ refusal, onKey }) {
  function submit(event) {
    event.preventDefault();
    key.set(new FormData(event.target).get("key").trim());
    onKey();
  }
  return html`
    <form class="card sign-in" onSubmit=${submit}>
      <${Logo} />
      <label>
        Admin key
        <input name="key" type="password" required autofocus pattern="[ -~]*" autocomplete="current-password" />
      </label>
      ${key.get() && html`<${Notice} kind="failed">${refusal.message}<//>`}
      <button class="primary">Sign in</button>
      <small><code>reelq keys create --admin</code> makes one. It stays in this tab.</small>
    </form>
  `;
}

function App() {
  const [{ admitted, refusal }, setState] = useState({});
  useEvent(events, "refused", (event) => setState({ refusal: event.detail }));
  // Through an outage too: the views say what is wrong, and recover by themselves.
  const admit = (answer) => answer.refused || setState({ admitted: true });
  const knock = () => void get("admin/workers").then(admit, admit);
  useEffect(knock, []);
  if (refusal) return html`<${SignIn} refusal=${refusal} onKey=${knock} />`;
  return admitted && html`<${Dashboard} />`;
}

render(html`<${App} />`, document.getElementById("app"));
