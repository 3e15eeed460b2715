// A form that submits a job, beside the job and the same request as code.
import { Actions } from "../actions.js";
import { post, session, usePolled } from "../api.js";
import { useAction } from "../buttons.js";
import { jobLink } from "../clips.js";
import { html, useRef, useState } from "../html.js";
import { amend } from "../navigation.js";
import { Loaded, Notice, Page, Trouble, withCode } from "../parts.js";
import { Fields } from "../try/fields.js";
import { readActions, requestOf, useDraft, withFileNames } from "../try/request.js";
import { Snippets } from "../try/snippets.js";
import { JobActions, Remarks, Screen, useJob } from "./job.js";

const EXAMPLES = { demo: "a red ball moves left on sand" };
const NEEDS_VIEWS = "This model needs a control for each camera, which this form lacks. Use `reelq generate --view`.";

export function Try({ params }) {
  const jobId = params.job ?? session.get("tried");
  const { polled, links, linksError } = useJob(jobId);
  const pools = usePolled("models", 3);
  const models = pools.data?.data ?? [];
  const [draft, change] = useDraft();
  const [uploading, setUploading] = useState(0);
  const model = models.find((served) => served.pool === (draft.pool ?? "default")) ?? models[0];
  const request = requestOf(draft, model);
  const example = EXAMPLES[model?.model] ?? "A robot arm stacks three wooden blocks";
  const result = useRef();
  async function generate() {
    const action = request.action && (await readActions(new Blob([draft.action])));
    amend({ job: session.set("tried", (await submitOnce({ ...request, action })).id) });
    result.current?.scrollIntoView({ block: "nearest" });
  }
  const { run, error, button } = useAction(generate, JSON.stringify([request, model?.replicas]));
  const drafted = request.prompt || request.action_mode ? request : { ...request, prompt: example };
  function submit(event) {
    event.preventDefault();
    run();
  }
  const show = (job) => html`
    <${Screen} job=${job} /><${Remarks} job=${job} linksError=${linksError} />
    <div class="tools"><${JobActions} job=${job} links=${links} /><a class="button" href=${jobLink(job.id)}>Details</a></div>
    <${Actions} job=${job} />
  `;
  const waits = `No worker is ready${model ? ` in pool ${model.pool}` : ""}, so the job will wait.`;
  return html`
    <${Page} title="Try a prompt">
      <${Trouble} error=${pools.error} />
      <div class="columns">
        <form class="card stack" onSubmit=${submit}>
          <${Fields} ...${{ draft, change, models, model, example }} onUpload=${(more) => setUploading((count) => count + more)} />
          ${pools.data && !model?.replicas && html`<${Notice} kind="flagged">${waits}<//>`}
          ${model?.modes.includes("views") && html`<${Notice} kind="flagged">${withCode(NEEDS_VIEWS)}<//>`}
          <footer class="stack">
            ${error && html`<${Notice} kind="failed">${withCode(error.message)}<//>`}
            <button class="primary" ...${button} disabled=${uploading > 0 || !pools.data}>Generate</button>
          </footer>
        </form>
        <div class="stack">
          <div class="stack result" ref=${result}>
            ${
              params.job || (jobId && polled.error?.status !== 404)
                ? html`<${Loaded} from=${polled}>${show}<//>`
                : html`<div class="screen"><small>Your clip plays here</small></div>`
            }
          </div>
          <${Snippets}
            title=${polled.data ? "The same clip from a program" : "The same request from a program"}
            request=${withFileNames(polled.data?.request ?? drafted)}
          />
        </div>
      </div>
    <//>
  `;
}

/** Keeps a request's idempotency key until it is answered, so that sending it again is safe. */
async function submitOnce(request) {
  const body = JSON.stringify(request);
  const earlier = session.get("unanswered");
  const key = earlier?.body === body ? earlier.key : crypto.getRandomValues(new Uint32Array(4)).join("-");
  session.set("unanswered", { body, key });
  const job = await post("jobs", body, { "Idempotency-Key": key });
  session.set("unanswered", null);
  return job;
}
