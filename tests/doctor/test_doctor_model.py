"""A planted fault for each of the doctor's checks of a model, and `reelq download`."""

import hashlib
import json
import shutil
from dataclasses import replace

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

from reelq.doctor import machine, samples, services
from reelq.engine.checkpoint.source import fetch
from reelq.spec.layout import Layout
from reelq.worker.guardrails import policy
from reelq.worker.hardware import Gpu, Machine
from reelq.worker.ranks.group import RankGroup
from reelq.worker.ranks.handler import Handler
from reelq.worker.ranks.messages import Load
from support import causal, guardrail_models
from support.checkpoints import checkpoint, copy_of, distilled, edit_json
from support.engines import slow

TRANSFORMER, VAE = (
    f"{part}/diffusion_pytorch_model.safetensors" for part in ("transformer", "vae")
)
PROJECTION = "layers.1.self_attn.to_add_out.weight"
MODEL = "nvidia/Cosmos3-Tiny"


def change_tensor(file, name, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors[name] = change(tensors[name])
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items() if tensor is not None}, file
    )


@pytest.fixture(autouse=True)
def only_model_checks(monkeypatch):
    monkeypatch.setattr(services.ServiceChecks, "run", lambda checks: ())
    monkeypatch.setattr(machine.MachineChecks, "run", lambda checks: ())


@pytest.fixture
def misread(monkeypatch):
    """Runs a replica as one rank in this process. Maps layouts to other files for them to load."""
    folders = {}

    class InProcess(RankGroup):
        def start(self):
            folder = folders.get(self.plan.layout.label) or fetch(self.plan.card)
            self.plan = replace(self.plan, layout=Layout())
            self.handler = Handler(Load(self.plan, folder, 0, 0, None), {})

        def _ask(self, command, allowance):
            return [self.handler.run(command)]

    monkeypatch.setattr(samples, "RankGroup", InProcess)
    small = samples.SAMPLE_REQUEST.model_copy(update={"size": "64x32", "num_frames": 5})
    monkeypatch.setattr(samples, "SAMPLE_REQUEST", small)
    return folders


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An offline cache that holds a model under NVIDIA's name, and stand-ins for its guardrails."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    policy.why_guardrails_fail.cache_clear()
    yield guardrail_models.snapshot(tmp_path, MODEL, checkpoint("super"))
    policy.why_guardrails_fail.cache_clear()


@pytest.fixture
def guardrails(hub, monkeypatch, tmp_path):
    if not guardrail_models.PACKAGE.is_dir():
        pytest.skip("needs cosmos-guardrail where `make setup` puts it")
    variables = guardrail_models.install(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(policy, "python_path", lambda: {"PYTHONPATH": variables["PYTHONPATH"]})


@pytest.mark.slow
def test_a_sound_checkpoint_passes_on_real_ranks(doctor):
    found = doctor(checkpoint("nano"), "--tensor-parallel-size", 2)
    assert [name for name, text in found.items() if not text.startswith("ok")] == ["guardrails"]


def test_a_distilled_checkpoint_is_compared_too(doctor, misread):
    found = doctor(distilled())
    assert found["step"].startswith("ok") and found["decode"].startswith("ok")


@pytest.mark.slow
def test_a_causal_checkpoints_weights_are_compared_too(doctor, misread):
    found = doctor(causal.checkpoint("bimanual"))
    assert found["step"].startswith("ok") and found["decode"].startswith("ok")


def test_a_model_that_cannot_run_here_skips_its_other_checks(doctor):
    found = doctor("nvidia/Cosmos3-Nano", faults=["model"])
    assert "needs an NVIDIA GPU" in found.pop("model")
    assert all(text.startswith("skipped") for text in found.values())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensor: None, "is missing"),
        (lambda tensor: tensor.T, "has shape"),
        (lambda tensor: tensor.index_fill(0, torch.tensor([3]), torch.nan), "holds NaN"),
        (torch.zeros_like, "is all zeros"),
    ],
)
def test_a_wrong_tensor_in_the_files_is_named(doctor, tmp_path, change, words):
    folder = copy_of("super", tmp_path)
    change_tensor(folder / TRANSFORMER, PROJECTION, change)
    found = doctor(folder, faults=["files"])["files"]
    assert PROJECTION in found and words in found


def test_one_flipped_bit_in_the_hubs_cache_is_found(doctor, hub, misread):
    data, blobs = bytearray((hub / VAE).read_bytes()), hub.parents[1] / "blobs"
    name = hashlib.sha256(data).hexdigest()
    blobs.mkdir()
    (hub / VAE).rename(blobs / name)
    (hub / VAE).symlink_to(f"../../../blobs/{name}")
    doctor(MODEL, "--device", "cpu", "--no-guardrails")
    data[-4] ^= 1
    (blobs / name).write_bytes(data)
    found = doctor(MODEL, "--device", "cpu", "--no-guardrails", faults=["files"])
    assert f"{VAE} does not match the hub's checksum" in found["files"]


@pytest.mark.parametrize(
    ("check", "file", "name", "dtype"),
    [
        slow("step", TRANSFORMER, PROJECTION, "bfloat16"),
        ("step", TRANSFORMER, "layers.0.self_attn.norm_k.weight", "float32"),
        slow("decode", VAE, "decoder.up_blocks.1.resnets.0.conv1.weight", "bfloat16"),
    ],
)
def test_a_tensor_that_the_engine_reads_wrongly_differs_from_diffusers(
    doctor, misread, tmp_path, check, file, name, dtype
):
    misread["single"] = copy_of("super", tmp_path)
    change_tensor(misread["single"] / file, name, lambda tensor: tensor.roll(1, 0))
    assert "Report it" in doctor(checkpoint("super"), "--dtype", dtype, faults=[check])[check]


def test_a_layout_that_differs_from_one_gpu(doctor, misread, tmp_path):
    misread["tp2"] = copy_of("super", tmp_path)
    change_tensor(misread["tp2"] / TRANSFORMER, PROJECTION, lambda tensor: tensor.roll(64, 1))
    doctor(checkpoint("super"), "--tensor-parallel-size", 2, faults=["layout"])


def test_a_checkpoint_that_diffusers_cannot_run_is_a_warning(doctor, misread, tmp_path):
    folder = copy_of("super", tmp_path)
    edit_json(folder / "transformer/config.json", action_gen=True)
    found = doctor(folder)
    assert (
        found["step"].startswith("warning: diffusers cannot run") and "skipped" in found["decode"]
    )


def test_too_little_memory_for_the_default_clip_is_a_warning(doctor, monkeypatch):
    monkeypatch.setattr(
        Machine, "detect", lambda with_gpus: Machine((Gpu("A100", 36 << 30),), 1 << 40, 8)
    )
    monkeypatch.setattr(RankGroup, "start", lambda group: 1 / 0)
    found = doctor("random:nano", faults=["replica"])
    assert "warning: random:nano loads, but its default clip may not fit" in found["model"]
    assert "ZeroDivisionError" in found["replica"]


def test_a_replica_that_does_not_start(doctor):
    found = doctor("random:tiny", "--init-timeout", 0.01, faults=["replica"])
    assert "was not ready" in found["replica"]


@pytest.mark.slow
def test_a_broken_face_detector_is_found_before_any_job(doctor, guardrails, misread):
    found = doctor(MODEL, "--device", "cpu", faults=["guardrails"], BREAKING_WIDTH=64)
    assert "the detector broke" in found["guardrails"] and found["step"].startswith("ok")


@pytest.mark.slow
def test_download_tries_the_guardrails_and_names_the_commit(reelq, guardrails):
    said = reelq("download", MODEL).out
    assert "with its guardrails" in said
    assert said.endswith(f"HF_HUB_OFFLINE=1 reelq serve {MODEL} --revision {'0' * 40}\n")


def test_download_does_not_call_an_incomplete_cache_ready(reelq, hub):
    answer = json.loads(reelq("download", MODEL, "--no-guardrails", "--json").out)
    assert (answer["folder"], answer["guardrails"]) == (str(hub), False)
    (hub / VAE).unlink()
    assert "cannot be read" in reelq("download", MODEL, "--no-guardrails", status=1).err
    shutil.rmtree(hub)
    assert "Could not download" in reelq("download", MODEL, status=1).err
