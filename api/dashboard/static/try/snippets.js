// A request as a shell command and as a Python program. In both, what a user typed stays text.
import { key } from "../api.js";
import { html, useRef, useState } from "../html.js";
import { Card } from "../parts.js";
import { LocalFile } from "./request.js";

const SERVER = new URL(".", location.href).href.replace(/\/$/, "");

export function Snippets({ title, request }) {
  const about = key.get() && html`<small>Both read your key from <code>REELQ_API_KEY</code></small>`;
  return html`
    <${Card} title=${title} aside=${about}>
      <${Snippet} title="curl" code=${curl(request)} /><${Snippet} title="Python" code=${python(request)} />
    <//>
  `;
}

function Snippet({ title, code }) {
  const block = useRef();
  const [copied, setCopied] = useState();
  // Unlike the clipboard's API, this also works on a page that is served without TLS.
  function copy() {
    getSelection().selectAllChildren(block.current);
    if (document.execCommand("copy")) setCopied(code);
  }
  return html`
    <section class="snippet" aria-label=${title}>
      <header>${title}<button class="plain" onClick=${copy}>${copied === code ? "Copied" : "Copy"}</button></header>
      <pre ref=${block}>${code}</pre>
    </section>
  `;
}

/** Writes the shell command. A file always gets the same id, so the body can already name it. */
function curl(request) {
  const command = (route) =>
    `curl ${word(`${SERVER}/${route}`)}${key.get() ? ' -H "Authorization: Bearer $REELQ_API_KEY"' : ""}`;
  // curl has quoting of its own for a file's name, inside that of the shell.
  const file = (name) => (/^\w[\w.-]*$/.test(name) ? name : `"./${name.replace(/["\\]/g, "\\$&")}"`);
  const inputs = [request, ...Object.values(request.controls ?? {})].map((owner) => owner.input);
  const uploads = inputs.filter((input) => input instanceof LocalFile);
  return [
    ...uploads.map(({ name }) => `${command("uploads")} -F ${word(`file=@${file(name)}`)}`),
    `${command("jobs")} -H 'Content-Type: application/json' -d @- <<'JSON'`,
    `{\n${fields(request, (name, value) => `  "${name}": ${JSON.stringify(value)}`).join(",\n")}\n}`,
    "JSON\n",
  ].join("\n");
}

const word = (text) => (/^[\w@:/.=-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function python({ prompt, ...rest }) {
  return [
    "from reelq.client import Client\n",
    `with Client(${literal(SERVER)}) as client:`,
    "    job = client.submit(",
    `        ${literal(prompt)},`,
    ...fields(rest, (name, value) => `        ${name}=${literal(value)},`),
    "    )",
    `    client.download(job, f"{job.id}.${rest.num_frames === 1 ? "png" : "mp4"}")`,
    ...(rest.action_mode ? ['    client.download(job, f"{job.id}.actions.json", "actions")'] : []),
    "",
  ].join("\n");
}

/** Writes a value as Python, in which JSON's strings and numbers mean the same. */
function literal(value) {
  if (value instanceof LocalFile) return literal(value.name);
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (value && typeof value === "object" && !value.rawJSON) {
    return `{${fields(value, (name, item) => `${literal(name)}: ${literal(item)}`).join(", ")}}`;
  }
  const text = JSON.stringify(value);
  return { true: "True", false: "False", null: "None" }[text] ?? text;
}

const fields = (object, show) =>
  Object.entries(object).flatMap(([name, value]) => (value === undefined ? [] : show(name, value)));
