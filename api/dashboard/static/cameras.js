// A job with `views`, whose clip shows its cameras side by side.
import { amount, text } from "./format.js";
import { html } from "./html.js";

const MOST_COLUMNS = 4;

export const cameraLabel = (camera) => camera.replace(/^camera_/, "").replaceAll("_", " ");

const isBlank = (prompt) => !prompt || (typeof prompt === "string" && !prompt.trim());

/** Each camera with its caption, which is the request's prompt unless it has its own. */
export const captionsOf = ({ prompt, views }) =>
  (views ?? []).map((view) => [view.camera, isBlank(view.prompt) ? prompt : view.prompt]);

/** The text that stands for a job in a list: its prompt, or its first camera's caption. */
export const promptOf = (request) => text(captionsOf(request)[0]?.[1] ?? request.prompt);

/** Lays one `tile(view, index)` over each camera of the clip. The grid is that of spec/mosaic.py. */
export function Tiles({ job, tile, kind = "" }) {
  const { views } = job.request;
  const rows = Math.ceil(views.length / MOST_COLUMNS);
  const grid = { "--rows": String(rows), "--columns": String(Math.ceil(views.length / rows)) };
  return html`<div class="rig ${kind}" style=${grid}>${views.map((view, index) => html`<div key=${view.camera}>${tile(view, index)}</div>`)}</div>`;
}

/** Leaves out the scores of single cameras, `NAME.CAMERA`, which are shown on the clip. */
export const withoutCameras = (names) => names.filter((name) => !name.includes(".camera_"));

/** Names the cameras of a clip, each with its flag and with its own among a row's `scores`. */
export function CameraNames({ job, scores = {} }) {
  function label({ camera }) {
    const flag = job.views[camera]?.flag;
    const own = Object.entries(scores).filter(([name]) => name.endsWith(`.${camera}`));
    const figures = own.map(([name, { score }]) => `${name.slice(0, -camera.length - 1).replace(/^default$/, "score")} ${amount(score)}`);
    return html`<b class=${flag && "flagged"}>${[cameraLabel(camera), flag, ...figures].filter(Boolean).join(" · ")}</b>`;
  }
  return job.request.views && html`<${Tiles} job=${job} tile=${label} kind="names" />`;
}
