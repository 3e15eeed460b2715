"""The launch lines of NVIDIA's README and cookbooks, up to the plan for a node of H100s.

test_guardrails.py starts a server with one.
"""

import pytest
from typer.testing import CliRunner

from reelq.cli.main import app
from reelq.spec.errors import CannotServe
from reelq.spec.memory import GIB
from reelq.spec.presets import PUBLISHED_MODELS
from reelq.spec.request import JobRequest
from reelq.spec.resolve import resolve
from reelq.worker import placement
from reelq.worker.hardware import Gpu, Machine

LINE = (
    "serve nvidia/Cosmos3-{} --omni --model-class-name Cosmos3OmniDiffusersPipeline "
    "--allowed-local-media-path / --port 8000 --init-timeout 1800 {}"
)
LARGE = "--tensor-parallel-size 4 --enable-layerwise-offload"
CONFIG = """\
async_chunk: false
stages:
  - {stage_id: 0, max_num_seqs: 1, enforce_eager: true, trust_remote_code: true,
     model_class_name: Cosmos3OmniDiffusersPipeline,
     model_config: {guardrails: false, offload_guardrail_models: false}}
"""


class Planned(Exception):
    pass


@pytest.fixture
def launch(monkeypatch, tmp_path):
    def plan_and_stop(options, place=placement.place):
        raise Planned(place(options, Machine((Gpu("H100", 79 * GIB),) * 8, 1000 * GIB, 64)))

    def card_of(model, revision, base):
        return PUBLISHED_MODELS["-".join(model.split("-")[:2])].model_copy(update={"name": model})

    monkeypatch.setattr(placement, "place", plan_and_stop)
    monkeypatch.setattr(placement, "describe", card_of)
    monkeypatch.chdir(tmp_path)

    def run(model, flags, config=CONFIG):
        (tmp_path / "config.yaml").write_text(config)
        return CliRunner().invoke(app, LINE.format(model, flags).split())

    return run


@pytest.mark.parametrize(
    ("model", "flags", "layout", "guardrails"),
    [
        ("Nano", "", "single", True),
        ("Edge", "", "single", True),
        ("Super", LARGE, "tp4-offload", True),
        ("Super-Text2Image-4Step", LARGE, "tp4-offload", True),
        ("Super-Image2Video-4Step", LARGE, "tp4-offload", True),
        ("Nano", "--cfg-parallel-size 2", "cfg2", True),
        ("Nano", "--ulysses-degree 2", "ulysses2", True),
        ("Nano", "--trust-remote-code", "single", True),
        ("Nano", "--no-guardrails", "single", False),
        ("Nano", "--cosmos3-no-guardrails", "single", False),
        ("Nano", "--deploy-config config.yaml", "single", False),
    ],
)
def test_each_line_gives_its_plan(launch, model, flags, layout, guardrails):
    result = launch(model, flags)
    assert isinstance(result.exception, Planned), result.output
    (plan,) = result.exception.args[0].replicas
    assert (plan.layout.label, plan.card.guardrails) == (layout, guardrails)
    assert "warning" not in result.output


@pytest.mark.parametrize(
    ("flags", "speedup", "warning"),
    [
        ("", "none", None),
        ("--quantization fp8", "fp8", None),
        ("--cache-backend sea_cache --usp 2", "cache", None),
        ("--cache-backend cache_dit --quantization fp8", ("cache", "fp8"), None),
        ("--cache-backend sea_cache --cache-config {}", "cache", "--cache-config is a flag of"),
        ("--vae-use-tiling --vae-fast-path channels_last", "none", "--vae-use-tiling is a flag of"),
    ],
)
def test_flags_for_speed_set_the_default_of_requests(launch, flags, speedup, warning):
    result = launch("Nano", flags)
    card = result.exception.args[0].card
    assert resolve(JobRequest(prompt="A robot"), card).speedup == speedup
    assert resolve(JobRequest(prompt="A robot", speedup="none"), card).speedup == "none"
    assert warning in result.output if warning else "warning" not in result.output


def test_a_policys_line_names_its_model_and_its_timeout(launch):
    result = launch("Nano", "--served-model-name arm --robot-openpi-idle-timeout 0")
    assert result.exception.args[0].card.served_names == ("arm",)


def test_what_else_a_deploy_config_sets_gets_a_warning(launch):
    result = launch("Nano", "--deploy-config config.yaml", "stages: [{devices: '0,1'}]")
    assert result.exception.args[0].card.guardrails and "devices has no effect" in result.output


@pytest.mark.parametrize(
    ("flags", "config", "words"),
    [
        ("--deploy-config none.yaml", "", "cannot read"),
        ("--deploy-config config.yaml", "stages: [", "not YAML"),
        ("--deploy-config config.yaml", "guardrails: false", "a list of one stage"),
        ("--deploy-config config.yaml", CONFIG.replace("s: false", "s: 'no'"), "true or false"),
        (
            "--deploy-config config.yaml",
            "stages: [{default_sampling_params: {seed: 1}}]",
            "other clips",
        ),
        ("--no-guardrails --require-guardrails", "", "choose one"),
    ],
)
def test_what_leaves_the_guardrails_in_doubt_is_refused(launch, flags, config, words):
    error = launch("Nano", flags, config).exception
    assert isinstance(error, CannotServe) and words in error.message
