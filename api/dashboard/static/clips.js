// A job's picture: a poster in lists, and a player on its own page.
import { path, query, usePolled } from "./api.js";
import { promptOf } from "./cameras.js";
import { html, useRef, useState } from "./html.js";
import { Media, STILL } from "./media.js";
import { link } from "./navigation.js";
import { Badge } from "./parts.js";
import { Preview } from "./previews.js";

/** A job's status, or what is wrong with its clip. */
export function verdict(job) {
  if (job.status === "running" && job.preempted) return "preempted";
  return job.paused ? "paused" : (job.output?.flag ?? job.status);
}

/** Returns the jobs with what their status leaves out: `preempted`, `retried` and `cancelled_because`. */
export function useStandings(jobs) {
  const ids = jobs.filter((job) => ["running", "failed", "cancelled"].includes(job.status)).map((job) => job.id);
  const { data } = usePolled(ids.length > 0 && `dashboard/standings${query({ job: ids })}`, 1.5);
  const known = useRef({});
  known.current = data ?? known.current; // Another set of ids would otherwise blank them for a moment.
  return jobs.map((job) => ({ ...job, ...known.current[job.id] }));
}

export const jobLink = (id) => link(path`jobs/${id}`);

/** A job's clip or image. Browsers cannot play a lossless clip, so a silent one shows as a preview. */
export function Output({ job, ...attributes }) {
  const { id, output, request } = job;
  const isImage = output.num_frames === 1;
  if (request.lossless && !isImage && !request.generate_sound) {
    return html`<${Preview} key=${id} job=${job} name="video" ...${attributes} />`;
  }
  return html`<${Media} key=${id} url=${output.url} isImage=${isImage} ...${attributes} />`;
}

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
        <a key=${job.id} href=${jobLink(job.id)} title=${promptOf(job.request)}>
          <${Poster} job=${job} />
          ${verdict(job) !== "succeeded" && html`<${Badge} status=${verdict(job)} />`}
          <span class="lines">${promptOf(job.request)}</span>
        </a>
      `,
    )}
  </div>
`;
