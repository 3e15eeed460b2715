// A job's actions: a small plot for each value, with a cursor that follows the clip.
import { path, usePolled } from "./api.js";
import { plural } from "./format.js";
import { html, useEffect, useMemo, useState } from "./html.js";
import { Card, Loaded } from "./parts.js";

const POSE = ["x", "y", "z", ...[1, 2].flatMap((n) => [..."xyz"].map((c) => `rot ${n}${c}`))];
const ARM = [...POSE, "gripper"];
const JOINTS = [1, 2, 3, 4, 5, 6, 7].map((n) => `joint ${n}`);
// In every domain that has one of these widths, the values mean the same.
const NAMES = { 8: [...JOINTS, "gripper"], 9: POSE, 10: ARM };
const HOUR = 3600;

export function Actions({ job }) {
  const polled = usePolled(job.artifacts.actions && path`jobs/${job.id}/artifacts/actions`, HOUR);
  const frame = useFrame(job.artifacts.actions && job.output?.fps);
  if (!job.artifacts.actions) return null;
  const about = ({ shape, domain_name, normalized }) =>
    `${plural(shape[0], "action")} of ${domain_name}, in ${normalized ? "the model's" : "real"} units`;
  const title = job.request.action_mode === "forward_dynamics" ? "Given actions" : "Predicted actions";
  return html`
    <${Card} title=${title} aside=${polled.data && html`<small>${about(polled.data)}</small>`}>
      <${Loaded} from=${polled}>
        ${({ data, shape: [count, width] }) => html`
          <div class="traces">
            ${data[0].map(
              (_, column) => html`<${Trace}
                name=${NAMES[width]?.[column] ?? `value ${column}`}
                rows=${data}
                column=${column}
                at=${Math.min(frame, count - 1)}
              />`,
            )}
          </div>
        `}
      <//>
    <//>
  `;
}

/** Plots each value on its own scale, since metres and a gripper differ by orders of magnitude. */
function Trace({ name, rows, column, at }) {
  const [line, range] = useMemo(() => {
    const values = rows.map((row) => number(row[column]));
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const y = (value) => (high > low ? (high - value) / (high - low) : 0.5);
    const points = values.map((value, i) => `${i} ${y(value)}H${i + 1}`);
    return [`M${points.join("L")}`, `${short(low)} to ${short(high)}`];
  }, [rows, column]);
  return html`
    <div class="trace running">
      <span>${name}<b>${short(number(rows[at][column]))}</b></span>
      <svg viewBox="0 0 ${rows.length} 1" preserveAspectRatio="none" role="img" aria-label=${name}>
        <line x1=${at + 0.5} x2=${at + 0.5} y1="0" y2="1" /><path d=${line} />
      </svg>
      <small>${range}</small>
    </div>
  `;
}

const number = (value) => Number(value.rawJSON ?? value);
const short = (value) => Number(value.toPrecision(3));

/** The number of the frame that the page's player shows. */
function useFrame(fps) {
  const [frame, setFrame] = useState(0);
  useEffect(() => {
    if (!fps) return;
    const time = () => document.querySelector(".screen video")?.currentTime ?? 0;
    const timer = setInterval(() => setFrame(Math.floor(time() * fps + 1e-3)), 50);
    return () => clearInterval(timer);
  }, [fps]);
  return frame;
}
