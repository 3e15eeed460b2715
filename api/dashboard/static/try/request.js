// What the form holds, and the request that follows from it.
import { session } from "../api.js";
import { useState } from "../html.js";

export const HINTS = { edge: "Edge", blur: "Blur", depth: "Depth", seg: "Segmentation", wsm: "World scenario map" };
export const DERIVABLE = ["edge", "blur"];

/** A file that has been uploaded. In JSON it is its id. */
export class Upload {
  constructor({ id, name }) {
    Object.assign(this, { id, name });
  }
  toJSON() {
    return this.id;
  }
}

/** The values of the form's fields by name. They outlast a visit to another page, and a reload. */
export function useDraft() {
  const [draft, setDraft] = useState(() => session.get("draft") ?? {});
  const change = (name, value) => setDraft((before) => session.set("draft", { ...before, [name]: value }));
  return [draft, change];
}

/** What the form offers for this model, or for a pool that has none yet. */
export function offers(model) {
  const has = (mode) => model?.modes.includes(mode) ?? false;
  const actions = ["forward_dynamics", "inverse_dynamics", "policy"].filter(has);
  return {
    input: has("image_to_video") || has("video_to_video") || has("transfer") || actions.length > 0,
    sound: has("sound"),
    controls: has("transfer"),
    actions,
    adapters: model?.adapters ?? [],
  };
}

/** Builds the request, without the fields that are empty or that the form does not show. */
export function requestOf(draft, model) {
  const offered = offers(model);
  const read = (convert, ...names) =>
    Object.fromEntries(names.filter((name) => draft[name]?.trim()).map((name) => [name, convert(draft[name])]));
  const upload = (name) => draft[name] && new Upload(draft[name]);
  const control = (hint) => ({
    input: upload(`${hint}.input`),
    weight: number(draft[`${hint}.weight`]),
    preset: (!draft[`${hint}.input`] && draft[`${hint}.preset`]) || undefined,
  });
  const hints = Object.keys(HINTS).filter((hint) => offered.controls && draft[hint]);
  return {
    prompt: draft.prompt ?? "",
    ...read(String, "negative_prompt"),
    ...read((size) => size.trim(), "size"),
    ...read(number, "num_frames", "fps", "num_inference_steps", "guidance_scale", "seed"),
    ...(offered.sound && draft.generate_sound && { generate_sound: true }),
    ...(offered.input && { input: upload("input") }),
    ...(hints.length && {
      controls: Object.fromEntries(hints.map((hint) => [hint, control(hint)])),
      ...read(number, "control_guidance"),
    }),
    ...(offered.actions.includes(draft.action_mode) && {
      ...read(String, "action_mode", "domain_name", "action_view_point"),
      ...read(number, "action_chunk_size", "num_chunks", "raw_action_dim"),
      ...read(json, "action_stats"),
      ...(draft.action_mode === "policy" && model.policy?.takes_state && read(json, "state")),
      ...(draft.action_mode === "forward_dynamics" && read(rows, "action")),
    }),
    ...(offered.adapters.includes(draft.lora) && { lora: { name: draft.lora, scale: number(draft.scale) } }),
    pool: model?.pool,
    priority: draft.priority ?? "interactive",
  };
}

// These leave text as it is if they cannot read it, and the API then names the field and its rule.

/** Reads a number. A 64-bit seed stays text, which the API takes, since JavaScript would round it. */
function number(text = "") {
  if (!text.trim()) return undefined;
  return Number.isSafeInteger(Math.trunc(text)) ? Number(text) : text.trim();
}

function json(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

/** A list in JSON, a job's own actions, or one action on each line, perhaps under a header. */
function rows(text) {
  if (/^\s*[[{]/.test(text)) return json(text).data ?? json(text);
  const lines = text.trim().split(/\s*\n\s*/);
  const table = lines.map((line) => line.split(/\s*[,;]\s*|\s+/).map((cell) => number(cell) ?? cell));
  return table[0].some(Number.isFinite) ? table : table.slice(1);
}
