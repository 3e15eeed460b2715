"""Checks of a model: that it fits, its files, its guardrails, and its results beside diffusers'."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..engine.checkpoint.source import fetch
from ..spec.admission import admit
from ..spec.architecture import DistilledConfig
from ..spec.errors import CannotServe, InvalidRequest
from ..spec.layout import Layout
from ..spec.memory import gib
from ..spec.options import EngineOptions
from ..spec.plan import GroupPlan
from ..spec.presets import DEFAULT_MODEL, PUBLISHED_MODELS
from ..spec.request import JobRequest
from ..spec.resolve import resolve
from ..worker.guardrails.policy import GUARDRAILS_REMEDY, why_guardrails_fail
from ..worker.placement import Placement, place
from .findings import Concern, Fault, Finding, Skipped, run_check
from .samples import Errors, StepSample, limits, recipe_for, sample_replica

_REPORT_A_BUG = "Do not serve this model here. Report it as a bug, with the output of --json"
# These stand in for diffusers' own errors where it has not run. They are rounded up from those at
# Nano's shape.
_USUAL_ROUNDING = {"bfloat16": Errors(0.03, 1.0), "float32": Errors(0, 0)}
# With more rounding than this, the limits are so wide that a wrong result could pass.
_MAX_ROUNDING = Errors(0.15, 8)


class ModelChecks:
    """The checks of one model. Each skips itself if an earlier one has not left what it needs."""

    def __init__(self, options: EngineOptions, place_worker: Callable[[], Placement]) -> None:
        self._options, self._place_worker = options, place_worker
        self._plan: GroupPlan | None = None
        self._folder: Path | None = None
        self._files_are_sound = False
        self._chosen: StepSample | None = None
        """From the layout that the flags choose."""
        self._single: StepSample | None = None
        """From one plain GPU, if that is another layout and the model fits on it."""
        self._truth: StepSample | None = None
        """From diffusers in float32."""
        self._rounding: Errors | None = None
        """How far diffusers is from that truth in the model's own dtype."""

    def run(self) -> Iterator[Finding]:
        files = "Delete the damaged files, and fetch them again with `reelq download`"
        layout = "Try NCCL_P2P_DISABLE=1 or another layout, and report it with the output of --json"
        model = "Change the model or the flags; `reelq plan` lists the layouts that fit"
        replica = "Put right any finding above, and read the ranks' log"
        yield run_check("model", self._model, model)
        yield run_check("files", self._files, files)
        yield run_check("guardrails", self._guardrails, GUARDRAILS_REMEDY)
        yield run_check("replica", self._replica, replica)
        yield run_check("step", self._step, _REPORT_A_BUG)
        yield run_check("decode", partial(self._against_diffusers, "decode"), _REPORT_A_BUG)
        yield run_check("layout", self._layout, layout)

    def _model(self) -> str:
        self._plan = plan = _for_sampling(self._place_worker())
        card, capacity = plan.card, plan.capacity
        assert capacity
        try:
            tight = admit(card.architecture, capacity, resolve(JobRequest(prompt="A clip"), card))
        except InvalidRequest as error:
            tight = [error.message]
        if tight:
            raise Concern(f"{card.name} loads, but its default clip may not fit. {tight[0]}")
        name = card.name + (f" at revision {card.revision}" if card.revision else "")
        return (
            f"{name} fits on {capacity.replica} as {plan.layout.label} in {plan.dtype}, which "
            f"leaves {gib(capacity.free)} on each for a job"
        )

    def _files(self) -> str:
        card = self._planned.card
        self._folder = fetch(card)
        if self._folder is None:
            self._files_are_sound = True
            raise Skipped("Random weights have no files")
        from .files import check_files

        detail = check_files(card, self._folder)
        self._files_are_sound = True
        return detail

    def _guardrails(self) -> str:
        plan = self._planned
        if not plan.card.guardrails:
            raise Skipped("They are off for this model")
        if cause := why_guardrails_fail():
            self._plan = _unguarded(plan)  # The other checks can run without them.
            raise Fault(f"They do not load or run: {cause}")
        return "They load, and check a prompt and a frame"

    def _replica(self) -> str:
        plan = self._planned
        if not self._files_are_sound:
            raise Skipped("It needs sound files")
        self._chosen = sample_replica(plan)
        single = None if plan.layout == Layout() else self._single_plan()
        if single:
            self._single = sample_replica(single)
        return f"It starts as {plan.layout.label}, takes a step and decodes"

    def _step(self) -> str:
        ours, plan = self._sampled, self._planned
        if self._folder is None:
            raise Skipped("Random weights have no files for diffusers to read")
        if plan.card.base:
            raise Skipped("diffusers cannot read an export of NVIDIA's framework")
        policy = plan.card.architecture.fp8
        if policy and policy.is_fp8(0, 1):
            raise Skipped("This checkpoint has no 16-bit step, which is the kind that is compared")
        try:
            from .reference import DiffusersSampler

            reference = DiffusersSampler(plan, self._folder)
            theirs = reference.sample(ours.noise, plan.dtype)
            exact = plan.dtype == "float32"
            self._truth = theirs if exact else reference.sample(ours.noise, "float32")
        except Exception as error:
            raise Concern(
                f"diffusers cannot run this checkpoint: {type(error).__name__}: {error}"[:400],
                "Nothing was compared, so look at a few clips before you make many",
            ) from error
        self._rounding = theirs.errors(self._truth)
        return self._against_diffusers("step")

    def _against_diffusers(self, stage: str) -> str:
        ours = self._single or self._sampled
        if not (self._truth and self._rounding):
            raise Skipped("It needs diffusers' results")
        error = getattr(ours.errors(self._truth), stage)
        rounding = getattr(self._rounding, stage)
        limit = getattr(limits(self._rounding), stage)
        unit = "" if stage == "step" else " levels of 255"
        own = f"; diffusers' own in {self._planned.dtype} is {rounding:.2g}" if rounding else ""
        detail = (
            f"The error against diffusers in float32 is {error:.2g}{unit}, "
            f"with a limit of {limit:.2g}{own}"
        )
        if not error <= limit:  # NaN fails too.
            raise Fault(detail)
        if rounding > getattr(_MAX_ROUNDING, stage):
            raise Concern(
                f"{detail}, which is too much to judge by", "Run this with --dtype float32"
            )
        return detail

    def _layout(self) -> str:
        chosen, plan = self._sampled, self._planned
        if plan.layout == Layout():
            raise Skipped("The layout is one plain GPU")
        if self._single is None:
            raise Skipped("The model does not fit on one GPU, so step and decode ran in the layout")
        errors = chosen.errors(self._single)
        limit = limits(self._rounding or _USUAL_ROUNDING[plan.dtype])
        detail = (
            f"{plan.layout.label} differs from one GPU by {errors.step:.2g} in a step, with a "
            f"limit of {limit.step:.2g}, and by {errors.decode:.2g} in a decode, with a limit of "
            f"{limit.decode:.2g}"
        )
        if not (errors.step <= limit.step and errors.decode <= limit.decode):
            raise Fault(detail)
        return detail

    def _single_plan(self) -> GroupPlan | None:
        """Return the plan for one plain GPU, or None if the model or the sample would not fit."""
        revision = self._planned.card.revision
        options = replace(
            self._options, layout=Layout(), replicas=1, mix=(), elastic=False, revision=revision
        )
        try:
            plan = _for_sampling(
                place(replace(options, guardrails=False, require_guardrails=False))
            )
            recipe_for(plan.card.model_copy(update={"capacity": plan.capacity}))
        except (CannotServe, InvalidRequest):
            return None
        return plan

    @property
    def _planned(self) -> GroupPlan:
        if self._plan is None:
            raise Skipped("It needs a model that fits")
        return self._plan

    @property
    def _sampled(self) -> StepSample:
        if self._chosen is None:
            raise Skipped("It needs a replica that starts")
        return self._chosen


def _for_sampling(placement: Placement) -> GroupPlan:
    """Return the first replica's plan, with the usual sampler, as a distilled one adds noise."""
    card = placement.card.for_probes()
    if isinstance(card.architecture.scheduler, DistilledConfig):
        usual = {"scheduler": PUBLISHED_MODELS[DEFAULT_MODEL].architecture.scheduler}
        card = card.model_copy(update={"architecture": card.architecture.model_copy(update=usual)})
    return replace(placement.replicas[0], card=card)


def _unguarded(plan: GroupPlan) -> GroupPlan:
    return replace(plan, card=plan.card.model_copy(update={"guardrails": False}))
