// A job's picture: a poster in lists, and a player on its own page.
import { path } from "./api.js";
import { text } from "./format.js";
import { html, useState } from "./html.js";
import { Badge, link } from "./parts.js";

/** A job's status, or what is wrong with its clip. */
export const verdict = (job) =>
  ["blank", "frozen"].find((flag) => job.output?.checks[flag]) ?? job.status;

export const jobLink = (id) => link(path`jobs/${id}`);

/** Each poll signs the link afresh. Keeping the first until it fails spares a reload each time. */
export function Media({ output, fragment = "", ...attributes }) {
  const [held, setHeld] = useState({ url: output.url });
  const fail = () =>
    setHeld(held.renewed || held.url === output.url ? {} : { url: output.url, renewed: true });
  const work = () => held.renewed && setHeld({ url: held.url });
  if (!held.url) return html`<small>This browser cannot show it</small>`;
  if (output.num_frames === 1) return html`<img src=${held.url} alt="" onError=${fail} />`;
  return html`
    <video src=${held.url + fragment} loop playsinline onError=${fail} onCanPlay=${work} ...${attributes} />
  `;
}

export const Player = ({ job }) => html`
  <${Media} key=${job.id} output=${job.output} controls autoplay muted=${!job.request.generate_sound} />
`;

/** A gallery shows a clip whole, unless it is upright. */
const shapeOf = (output) => output && { "--shape": Math.max(1, output.width / output.height) };

/** Plays while the pointer is over it. Without the fragment, Safari draws no first frame. */
export const Poster = ({ job }) => html`
  <div class="poster ${job.status}" style=${shapeOf(job.output)}>
    ${
      job.output &&
      html`<${Media}
      key=${job.id}
      output=${job.output}
      fragment="#t=0.001"
      preload="metadata"
      muted
      onPointerEnter=${(event) => event.target.play().catch(() => {})}
      onPointerLeave=${(event) => event.target.pause()}
    />`
    }
  </div>
`;

export const Gallery = ({ jobs }) => html`
  <div class="gallery strip">
    ${jobs.map(
      (job) => html`
        <a key=${job.id} href=${jobLink(job.id)}>
          <${Poster} job=${job} />
          ${verdict(job) !== "succeeded" && html`<${Badge} status=${verdict(job)} />`}
          <span class="line">${text(job.request.prompt)}</span>
        </a>
      `,
    )}
  </div>
`;
