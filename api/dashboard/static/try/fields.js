// The fields of a request. Each group shows only if the model can use it.
import { named } from "../format.js";
import { html, useState } from "../html.js";
import { Options } from "../navigation.js";
import { DERIVABLE, HINTS, offers, priorities, readActions, upload } from "./request.js";

const NUMBERS = { num_frames: "Frames", fps: "Frames a second", num_inference_steps: "Steps", guidance_scale: "Guidance" };
const VIDEOS = "video/*,.mkv,.zip,.npy";
const PRESETS = ["very_low", "low", "medium", "high", "very_high"];
const VIEW_POINTS = ["ego_view", "third_person_view", "wrist_view", "concat_view"];
const ACTION_INPUTS = {
  forward_dynamics: "Makes the clip that the actions lead to. The input is its first frame.",
  inverse_dynamics: "Finds the actions between the frames of the input video.",
  policy: "Makes actions for the prompt's task, and their clip. The input is its first frame.",
};

export function Fields({ draft, change, models, model, example, onUpload }) {
  const offered = offers(model);
  const form = widgets(draft, change, onUpload);
  const { field, area, menu, check, file } = form;
  // Controls and actions have defaults of their own.
  const special = draft.action_mode || Object.keys(HINTS).some((hint) => draft[hint]);
  const defaults = special ? {} : Number(draft.num_frames) === 1 ? model?.image_defaults : model?.defaults;
  const pools = Object.fromEntries(models.map((served) => [served.pool, `${served.model}, in pool ${served.pool}`]));
  return html`
    ${area("prompt", "Prompt", { rows: 4, autofocus: true, required: !draft.action_mode, placeholder: example })}
    ${area("negative_prompt", "Negative prompt")}
    ${model && menu("pool", "Model", pools, model.pool)}
    <div class="fields">
      ${field("size", "Size", defaults?.size, { list: "sizes", inputmode: "text" })}
      ${Object.entries(NUMBERS).map(([name, label]) => field(name, label, defaults?.[name]))}
      ${field("seed", "Seed", "Random", { inputmode: "text" })}
      ${menu("priority", "Priority", named(priorities()))}
      ${offered.adapters.length > 0 && menu("lora", "Adapter", { "": "None", ...named(offered.adapters, String) })}
      ${offered.adapters.includes(draft.lora) && field("scale", "Adapter's scale", 1, { inputmode: "text" })}
    </div>
    <datalist id="sizes">${["256p", "480p", "720p"].map((size) => html`<option value=${size} />`)}</datalist>
    ${offered.sound && check("generate_sound", "With sound")}
    ${offered.input && file("input", "Input: an image to start from, or a video", `image/*,${VIDEOS}`)}
    ${offered.controls && html`<${Controls} draft=${draft} form=${form} />`}
    ${offered.actions.length > 0 && html`<${Acting} ...${{ draft, change, form, model }} modes=${offered.actions} />`}
  `;
}

function Controls({ draft, form: { field, menu, check, file } }) {
  const chosen = Object.keys(HINTS).filter((hint) => draft[hint]);
  function control(hint) {
    const [kind, derivable] = [HINTS[hint], DERIVABLE.includes(hint)];
    return html`
      <div class="stack" key=${hint}>
        ${file(`${hint}.input`, `${kind} video${derivable ? ", unless it is derived from the input" : ""}`, VIDEOS)}
        <div class="fields">
          ${derivable && !draft[`${hint}.input`] && menu(`${hint}.preset`, `${kind} preset`, named(PRESETS), "medium")}
          ${field(`${hint}.weight`, `${kind} weight`, 1)}
        </div>
      </div>
    `;
  }
  return html`
    <fieldset class="stack">
      <legend>Controls: videos that the clip follows</legend>
      <div class="tools">${Object.entries(HINTS).map(([hint, label]) => check(hint, label))}</div>
      ${chosen.map(control)}
      ${chosen.length > 0 && html`<div class="fields">${field("control_guidance", "Control guidance")}</div>`}
    </fieldset>
  `;
}

function Acting({ draft, change, form: { field, area, menu }, model, modes }) {
  const [mistake, setMistake] = useState();
  async function load({ target }) {
    const [file] = target.files;
    if (!file) return;
    try {
      change("action", asLines(await readActions(file)));
      setMistake();
    } catch (error) {
      change("action", "");
      setMistake(`${file.name}: ${error.message.replace("action: ", "")}`);
    }
    target.value = "";
  }
  // The snippets need a list. Generate reports a mistake in the text.
  const tidy = ({ target, target: { value } }) =>
    readActions(new Blob([value])).then((rows) => target.value === value && change("action", asLines(rows)), () => {});
  const given = html`
    ${area("action", "Actions: one on each line, or a list in JSON", { rows: 4, required: true, onChange: tidy })}
    <label>Or read them from a CSV, JSON or .npy file<input type="file" onChange=${load} /></label>
    ${mistake && !draft.action && html`<small class="refusal" role="alert">${mistake}</small>`}
  `;
  const details = html`
    <small>${ACTION_INPUTS[draft.action_mode]}</small>
    <div class="fields">
      ${menu("domain_name", "Domain", { "": "Choose one", ...named(model.domains ?? [], String) })}
      ${menu("action_view_point", "View point", named(VIEW_POINTS), model.policy?.action_view_point ?? undefined)}
      ${field("raw_action_dim", "Values an action")}
      ${field("action_chunk_size", "Actions a chunk", model.policy?.action_chunk_size ?? 16)} ${field("num_chunks", "Chunks")}
    </div>
    ${draft.action_mode === "forward_dynamics" && given}
    ${draft.action_mode === "policy" && model.policy?.takes_state && area("state", "The robot's state", { rows: 1, required: true, placeholder: "[…]" })}
    ${area("action_stats", "Statistics, for real units", { rows: 1, placeholder: '{"q01": […], "q99": […]}, or none' })}
  `;
  return html`
    <fieldset class="stack">
      <legend>Actions of a robot or vehicle</legend>
      ${menu("action_mode", "Action mode", { "": "None", ...named(modes) })}
      ${modes.includes(draft.action_mode) && details}
    </fieldset>
  `;
}

const asLines = (rows) => `[${rows.map((row) => JSON.stringify(row)).join(",\n ")}]`;

/** Labelled inputs, each of which shows and changes one value of the draft. */
function widgets(draft, change, onUpload) {
  const bound = (name, otherwise = "") => ({
    name,
    value: draft[name] ?? otherwise,
    onInput: ({ target }) => change(name, target.value),
  });
  const labelled = (name, label, input) => html`<label key=${name}>${label}${input}</label>`;
  return {
    field: (name, label, hint = "Default", more = {}) =>
      labelled(name, label, html`<input inputmode="decimal" placeholder=${hint} ...${bound(name)} ...${more} />`),
    area: (name, label, more = {}) => labelled(name, label, html`<textarea rows="2" ...${bound(name)} ...${more} />`),
    menu(name, label, options, otherwise = Object.keys(options)[0]) {
      const value = Object.hasOwn(options, draft[name]) ? draft[name] : otherwise;
      return labelled(name, label, html`<select ...${bound(name)} value=${value}><${Options} of=${options} /></select>`);
    },
    check: (name, label) => html`
      <label key=${name} class="check">
        <input type="checkbox" name=${name} checked=${!!draft[name]} onChange=${({ target }) => change(name, target.checked)} />${label}
      </label>
    `,
    file: (name, label, accept) =>
      html`<${FileField} key=${name} chosen=${draft[name]} ...${{ name, label, accept, change, onUpload }} />`,
  };
}

/** Uploads its file at once, so that a bad one is refused beside this field. */
function FileField({ name, label, accept, chosen, change, onUpload }) {
  const [state, setState] = useState({});
  async function send({ target }) {
    const [file] = target.files;
    if (!file) return;
    setState({ busy: true });
    onUpload(1);
    try {
      change(name, await upload(file));
      setState({});
    } catch (error) {
      setState({ error: `${file.name}: ${error.message}` });
      target.value = "";
    }
    onUpload(-1);
  }
  if (chosen) {
    return html`
      <div class="chosen">
        <span>${label}<small>${chosen.name}, ${chosen.width}×${chosen.height}</small></span>
        <button type="button" onClick=${() => change(name, undefined)}>Remove</button>
      </div>
    `;
  }
  return html`
    <label>
      ${label}${state.busy && " (uploading…)"}
      <input type="file" name=${name} accept=${accept} disabled=${state.busy} onChange=${send} />
    </label>
    ${state.error && html`<small class="refusal" role="alert">${state.error}</small>`}
  `;
}
