// A job's inputs and controls as the model got them, played in step with its clip.
import { get, isOutage, path } from "./api.js";
import { Tiles } from "./cameras.js";
import { words } from "./format.js";
import { html, useEffect, useRef, useState } from "./html.js";
import { Media, STILL } from "./media.js";

const RETRY_MS = 3000;
const SEEK_BEYOND_SECONDS = 0.2;

/** The names of the job's inputs. It has none until it has started, and a derived control comes with its clip. */
export function inputsOf(job) {
  if (!job?.provenance) return [];
  const { input, controls, keep_mask, views } = job.request;
  // The files of all cameras count as one input, which is laid out like the clip.
  if (views) return ["controls", ...(views.some((view) => view.input) ? ["inputs"] : [])];
  const own = input && !input.startsWith("observation_") && "input";
  const hints = Object.keys(controls ?? {}).filter((hint) => controls[hint].input || job.output);
  return [own, ...hints.map((hint) => `control_${hint}`), keep_mask && "keep_mask"].filter(Boolean);
}

export const inputLabel = (name) => words(name.replace(/^control_(.*)/, "$1 control"));

// A preview may take long to make, and a browser has only six connections. So calls take turns in
// two lines, which leaves the other connections to polls and decisions.
const lines = [Promise.resolve(), Promise.resolve()];

function inTurn(work) {
  const done = lines.shift().then(work);
  lines.push(done.catch(() => {}));
  return done;
}

/** Shows one preview. The server makes it on the first call, so that waits until it is near the screen. */
export function Preview({ job, name, ...attributes }) {
  const place = useRef();
  const [{ link, error }, setState] = useState({});
  const [round, setRound] = useState(0);
  const renew = () => setRound((round) => round + 1);
  useEffect(() => {
    let [isNear, isAsked, timer] = [false, false];
    async function ask() {
      if (!isNear || isAsked) return;
      isAsked = true;
      try {
        setState({ link: await get(path`jobs/${job.id}/previews/${name}`, { signal: null }) });
      } catch (error) {
        setState({ error });
        if (isOutage(error)) timer = setTimeout(renew, RETRY_MS);
      }
    }
    const observer = new IntersectionObserver(
      (entries) => (isNear = entries.at(-1).isIntersecting) && inTurn(ask),
      { rootMargin: "50%" },
    );
    observer.observe(place.current.parentElement);
    return () => {
      isNear = false;
      observer.disconnect();
      clearTimeout(timer);
    };
  }, [round]);
  return html`
    <small ref=${place} hidden=${!!link}>${error ? `No preview. ${error.message}` : "Making a preview…"}</small>
    ${link && html`<${Media} url=${link.url} isImage=${link.is_image} renew=${renew} ...${attributes} />`}
  `;
}

export function InputPreview({ job, name }) {
  const preview = (name) => html`<${Preview} key=${`${job.id} ${name}`} job=${job} name=${name} ...${STILL} loop=${false} />`;
  if (!job.request.views) return preview(name);
  const file = name === "controls" ? "control" : "input";
  return html`<${Tiles} job=${job} tile=${(view, index) => view[file] && preview(`views.${index}.${file}`)} />`;
}

/** The style that gives a picture its clip's shape. */
export const clipShape = (job) => job?.output && { "--shape": job.output.width / job.output.height };

export const Input = ({ job, name, source }) => html`
  <figure class="input follows">
    <div class="poster" style=${clipShape(job)}><${InputPreview} job=${job} name=${name} /></div>
    <figcaption><small>${[inputLabel(name), source].filter(Boolean).join(": ")}</small></figcaption>
  </figure>
`;

/**
 * Returns a ref. While `isActive`, the videos inside its `.follows` elements show the same moment
 * as the one that `leaderSelector` finds.
 */
export function useInStep(leaderSelector, isActive = true) {
  const root = useRef();
  useEffect(() => {
    if (!isActive) return;
    const element = root.current;
    let [followers, request] = [[]];
    function tick() {
      const leader = element.querySelector(leaderSelector);
      const now = leader ? [...element.querySelectorAll(".follows video")].filter((video) => video !== leader) : [];
      for (const video of followers) if (!now.includes(video) && video !== leader) video.pause();
      followers = now;
      for (const video of followers) follow(leader, video);
      request = requestAnimationFrame(tick);
    }
    tick();
    return () => {
      cancelAnimationFrame(request);
      for (const video of followers) video.pause();
    };
  }, [isActive]);
  return root;
}

function follow(leader, video) {
  if (!video.readyState || video.seeking) return;
  const end = video.duration - 0.001; // A shorter input stays on its last frame.
  const time = Math.min(leader.currentTime, end);
  const lag = time - video.currentTime;
  const stands = leader.paused || time === end;
  if (stands) video.pause();
  else if (video.paused && !video.ended) video.play().catch(() => {});
  if (Math.abs(lag) > (stands ? 0.002 : SEEK_BEYOND_SECONDS) || (video.ended && lag < -0.05)) video.currentTime = time;
  // Seeking stutters, so a small lag is made up by playing faster or slower.
  else video.playbackRate = 1 + 4 * lag;
}
