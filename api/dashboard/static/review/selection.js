// Which clip the keys act on. It is kept in view, and remembered for each address.
import { session, useEvent } from "../api.js";
import { useLayoutEffect, useState } from "../html.js";
import { here, neighbours } from "../navigation.js";

const clips = () => [...document.querySelectorAll(".clip")];
const clipOf = (id) => clips().find((clip) => clip.dataset.job === id);

/** Whether at least half of a clip's picture shows, or half of the screen is filled by it. */
function isInView(clip) {
  if (!clip) return false;
  const { top, bottom, height } = clip.querySelector(".poster").getBoundingClientRect();
  const covered = Math.max(0, document.querySelector(".notices").getBoundingClientRect().bottom);
  return Math.min(bottom, innerHeight) - Math.max(top, covered) >= Math.min(height, innerHeight - covered) / 2;
}

/**
 * Returns the `chosen` job's id, and ways to change it. If that clip leaves the list, no other is
 * chosen, since a key that was meant for it would reject that one.
 */
export function useSelection(rows, next) {
  const [{ chosen, reveal }, setState] = useState(() => {
    const wanted = session.get(`chosen ${here().address}`);
    const row = { first: rows[0], last: rows.at(-1) }[wanted] ?? rows.find(({ job_id }) => job_id === wanted);
    return { chosen: (row ?? rows[0]).job_id, reveal: row && {} };
  });
  /** `reveal` is a new object whenever the clip is to be scrolled to. */
  function choose(id, reveal) {
    session.set(`chosen ${here().address}`, id);
    setState({ chosen: id, reveal });
  }
  /** Scrolls to the chosen clip, with as much of its take as fits. */
  function show() {
    const clip = clipOf(chosen);
    if (clip?.closest(".take").offsetHeight < innerHeight) clip.closest(".take").scrollIntoView({ block: "nearest" });
    clip?.scrollIntoView({ block: "nearest" });
  }
  useLayoutEffect(() => {
    if (reveal) show();
    else chooseInView();
    // Enter would otherwise press a button of the clip that was chosen before.
    const focused = document.activeElement.closest(".clip");
    if (focused && focused !== clipOf(chosen)) document.activeElement.blur();
  }, [chosen, reveal]);

  function chooseInView() {
    const visible = !isInView(clipOf(chosen)) && clips().find(isInView);
    if (visible) choose(visible.dataset.job);
  }
  useEvent(window, "scroll", () => clipOf(chosen) && chooseInView());

  // Fresh rows or another layout may move the clip. This reads its place before they are drawn.
  const wasInView = isInView(clipOf(chosen));
  useLayoutEffect(() => void (wasInView && !isInView(clipOf(chosen)) && show()));

  return {
    chosen,
    choose,
    /** Returns whether the chosen clip is in view. If it is not, it is brought there. */
    confirmInView() {
      const wasInView = isInView(clipOf(chosen));
      if (!wasInView) show();
      return wasInView;
    },
    /** Moves to a job's clip, or without one to the page in the direction of `step`. */
    move(id, step, mayTurnPage) {
      if (!clipOf(chosen)) return choose((clips().find(isInView) ?? clips()[0]).dataset.job, {});
      if (id) return choose(id, {});
      const address = neighbours(next)[step > 0 ? "following" : "previous"];
      if (!address || !mayTurnPage) return show();
      session.set(`chosen ${address}`, step > 0 ? "first" : "last");
      location.hash = address;
    },
    /** Returns the first job of the take that is drawn below or above the chosen one. */
    across(step) {
      const own = clipOf(chosen)?.closest(".take").getBoundingClientRect();
      if (!own) return undefined;
      const distance = ({ top, left }) => step * (top - own.top) * innerWidth + Math.abs(left - own.left);
      const others = [...document.querySelectorAll(".take")].map((take) => [take, take.getBoundingClientRect()]);
      const beyond = others.filter(([, { top }]) => step * (top - own.top) > 1);
      const [nearest] = beyond.sort(([, one], [, other]) => distance(one) - distance(other));
      return nearest?.[0].querySelector(".clip").dataset.job;
    },
  };
}
