// The frame around the views: signing in, navigation, and which view an address names.
import { events, get, isOutage, key, useEvent, usePolled } from "./api.js";
import { html, render, useEffect, useState } from "./html.js";
import { link, useRoute } from "./navigation.js";
import { Notice } from "./parts.js";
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

// The other places show the whole service, which only an admin key may see.
const OPEN_TO_TENANTS = ["batches", "jobs"];

const Logo = () =>
  html`<span class="logo"><img src="dashboard/static/logo.svg" alt="" />reelq</span>`;

/** Shows as code the commands that the API's messages put between backticks. */
const Unserved = ({ message }) => html`
  <${Notice} kind="flagged unserved">
    ${message.split("`").map((part, index) => (index % 2 ? html`<code>${part}</code>` : part))}.${" "}
    <a href=${link("workers")}>See why</a>
  <//>
`;

function Dashboard({ admin }) {
  const { place: asked, id, params } = useRoute();
  const places = admin ? Object.keys(PLACES) : OPEN_TO_TENANTS;
  const place = places.includes(asked) ? asked : places[0];
  const { name, All, One } = PLACES[place];
  const unserved = usePolled(admin && "admin/workers", 3).data?.unserved ?? [];
  useEffect(() => void (document.title = `${name} · reelq`), [name]);
  const signOut = () => {
    sessionStorage.clear();
    location.reload();
  };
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
        <a href="docs">API reference</a>
        ${key.get() && html`<button class="plain" onClick=${signOut}>Sign out</button>`}
      </footer>
    </aside>
    <main key=${`${place}/${id}`}>
      ${unserved.map((entry) => html`<${Unserved} key=${entry.pool} message=${entry.message} />`)}
      <${(id && One) || All} id=${id} params=${params} admin=${admin} />
    </main>
  `;
}

function SignIn({ refusal, onKey }) {
  const [tries, setTries] = useState(0);
  const [mistake, setMistake] = useState();
  async function submit(event) {
    event.preventDefault();
    const typed = new FormData(event.target).get("key").trim();
    if (!/^[ -~]+$/.test(typed)) return setMistake(typed ? "A key has only ASCII characters" : "Enter your key");
    key.set(typed);
    const answer = await onKey();
    setMistake(answer.message);
    setTries(tries + 1);
  }
  const message = mistake ?? (key.get() && refusal.message);
  return html`
    <form class="card sign-in" onSubmit=${submit}>
      <${Logo} />
      <label>API key<input name="key" type="password" autofocus autocomplete="current-password" /></label>
      ${message && html`<${Notice} kind="failed">${message}${tries > 1 && ` (tried ${tries} times)`}<//>`}
      <button class="primary">Sign in</button>
      <small>A tenant's key shows its own work, and an admin key all. It stays in this tab.</small>
    </form>
  `;
}

function App() {
  const [{ admitted, admin, refusal }, setState] = useState({});
  useEvent(events, "refused", (event) => setState({ refusal: event.detail }));
  async function knock() {
    const answer = await get("admin/workers").then(() => ({ status: 200 }), (error) => error);
    if ([200, 403].includes(answer.status)) setState({ admitted: true, admin: answer.status === 200 });
    return answer;
  }
  // A page that opens in an outage shows the views, which say what is wrong and recover by themselves.
  async function open() {
    if (!isOutage(await knock())) return;
    setState({ admitted: true, admin: true });
    setTimeout(open, 3000);
  }
  useEffect(() => void open(), []);
  if (refusal) return html`<${SignIn} refusal=${refusal} onKey=${knock} />`;
  return admitted && html`<${Dashboard} admin=${admin} />`;
}

render(html`<${App} />`, document.getElementById("app"));
