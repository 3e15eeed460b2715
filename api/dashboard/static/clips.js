// A job's picture: a poster in lists, and a player on its own page.
import { path } from "./api.js";
import { text } from "./format.js";
import { html, useEffect, useMemo, useState } from "./html.js";
import { link } from "./navigation.js";
import { Badge } from "./parts.js";

const LONGEST_WAIT_MS = 30_000;

/** A job's status, or what is wrong with its clip. */
export const verdict = (job) => (job.paused ? "paused" : (job.output?.flag ?? job.status));

export const jobLink = (id) => link(path`jobs/${id}`);

/**
 * Keeps a signed link until it fails, since each poll brings a new one, which would reload the clip.
 * A browser does not say whether the network or the format was at fault, so it always tries again.
 */
export function Media({ url, isImage, fragment = "", ...attributes }) {
  const [{ failures, failed }, setState] = useState({ failures: 0 });
  const held = useMemo(() => url, [failed]);
  useEffect(() => {
    const wait = Math.min(250 * 2 ** failures, LONGEST_WAIT_MS);
    const timer = failed && setTimeout(() => setState({ failures }), wait);
    return () => clearTimeout(timer);
  }, [failed]);
  const fail = () => setState({ failures: failures + 1, failed: true });
  if (failed) return html`<small>It did not load, or this browser cannot show it. Trying again…</small>`;
  if (isImage) return html`<img src=${held} alt="" onError=${fail} />`;
  return html`<video src=${held + fragment} loop playsinline onError=${fail} ...${attributes} />`;
}

export const Output = ({ job: { id, output }, ...attributes }) =>
  html`<${Media} key=${id} url=${output.url} isImage=${output.num_frames === 1} ...${attributes} />`;

/** The attributes of a video that shows its first frame. Without the fragment, Safari draws none. */
export const STILL = { fragment: "#t=0.001", preload: "metadata", muted: true };

export const Player = ({ job }) =>
  html`<${Output} job=${job} controls autoplay muted=${!job.request.generate_sound} />`;

/** Returns the style that gives a tile its clip's shape. An upright clip gets a square. */
const shapeOf = (output) => output && { "--shape": Math.max(1, output.width / output.height) };

/** Shows a job's poster, or else its output, and plays the clip while the pointer is over it. */
export function Poster({ job }) {
  const [hovered, setHovered] = useState(false);
  const poster = job.output?.poster_url;
  const hover = ({ type, pointerType }) => setHovered(type === "pointerenter" && pointerType === "mouse");
  const still = poster ? html`<${Media} url=${poster} isImage />` : html`<${Output} job=${job} ...${STILL} />`;
  return html`
    <div class="poster ${job.status}" style=${shapeOf(job.output)} onPointerEnter=${hover} onPointerLeave=${hover}>
      ${job.output && html`${still}${hovered && html`<div><${Output} job=${job} autoplay muted /></div>`}`}
    </div>
  `;
}

export const Gallery = ({ jobs }) => html`
  <div class="gallery strip">
    ${jobs.map(
      (job) => html`
        <a key=${job.id} href=${jobLink(job.id)} title=${text(job.request.prompt)}>
          <${Poster} job=${job} />
          ${verdict(job) !== "succeeded" && html`<${Badge} status=${verdict(job)} />`}
          <span class="lines">${text(job.request.prompt)}</span>
        </a>
      `,
    )}
  </div>
`;
