// What the form holds, and the request that follows from it.
import { caller, postFile, session } from "../api.js";
import { useState } from "../html.js";

export const HINTS = { edge: "Edge", blur: "Blur", depth: "Depth", seg: "Segmentation", wsm: "World scenario map" };
export const DERIVABLE = ["edge", "blur"];

/** A file on the user's machine, where a program names it in place of its upload's `id`. */
export class LocalFile {
  constructor(id, name) {
    Object.assign(this, { id, name });
  }
  toJSON() {
    return this.id;
  }
}

/** Uploads a file, and remembers its name. */
export async function upload(file) {
  const stored = await postFile("uploads", file);
  session.set("file names", { ...session.get("file names"), [stored.id]: file.name });
  return { ...stored, name: file.name };
}

/** Returns the request with a `LocalFile` for each upload. Files that share a name keep their ids. */
export function withFileNames(request) {
  const names = session.get("file names") ?? {};
  const ids = [request, ...Object.values(request.controls ?? {})].map((owner) => owner.input);
  const isClear = (id) => names[id] && ids.every((other) => other === id || names[other] !== names[id]);
  const named = (owner) => (isClear(owner.input) ? { ...owner, input: new LocalFile(owner.input, names[owner.input]) } : owner);
  const controls = Object.entries(request.controls ?? {}).map(([hint, control]) => [hint, named(control)]);
  return { ...named(request), ...(controls.length && { controls: Object.fromEntries(controls) }) };
}

/** Has the server read a file of actions, as `reelq` commands do, and returns its rows. */
export const readActions = (file) => postFile("dashboard/actions", file);

/** The priorities that the form offers: those that the caller may ask for, highest first. */
export function priorities() {
  const all = ["interactive", "normal", "bulk"];
  const highest = all.indexOf(caller.max_priority);
  return all.slice(highest, Math.max(highest + 1, 2));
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
  const control = (hint) => ({
    input: draft[`${hint}.input`]?.id,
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
    ...(offered.input && { input: draft.input?.id }),
    ...(hints.length && {
      controls: Object.fromEntries(hints.map((hint) => [hint, control(hint)])),
      ...read(number, "control_guidance"),
    }),
    ...(offered.actions.includes(draft.action_mode) && {
      ...read(String, "action_mode", "domain_name", "action_view_point"),
      ...read(number, "action_chunk_size", "num_chunks", "raw_action_dim"),
      ...read(json, "action_stats"),
      ...(draft.action_mode === "policy" && model.policy?.takes_state && read(json, "state")),
      ...(draft.action_mode === "forward_dynamics" && read(json, "action")),
    }),
    ...(offered.adapters.includes(draft.lora) && { lora: { name: draft.lora, scale: number(draft.scale) } }),
    pool: model?.pool,
    priority: priorities().find((priority) => priority === draft.priority) ?? priorities()[0],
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
