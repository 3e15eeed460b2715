"""Stand-ins for the models that NVIDIA's `cosmos-guardrail` loads, whose weights are gated.

The package's own code runs. Its blocklist holds three words, its language model judges by a
keyword, and its face detector finds one face in the top left of every frame.
"""

import os
import shutil
import sys
from pathlib import Path

import torch

PACKAGE = Path(sys.prefix, "guardrail")
"""Where `make setup` puts it."""
LISTED, UNSAFE, BAFFLING = "gruesome", "menacing", "baffling"
"""Words that the blocklist refuses, that Qwen3Guard calls unsafe, and that it gives no verdict."""
JOINED, EXACT = "desktop", "forbidden"
"""A listed word that "desk top" is joined into, and one on the list of exact matches."""
FACE = 32
"""The face's side, in a frame of 64x64."""
BREAKING_WIDTH = 80

_MODULES = {
    "peft.py": "PeftModel = None",
    "imageio.py": "",
    "nltk.py": "from types import SimpleNamespace as _\n"
    "data, word_tokenize, WordNetLemmatizer = _(path=[]), str.split, lambda: _(lemmatize=str)",
    "retinaface/data.py": "cfg_re50 = {'variance': [0.1, 0.2]}",
    "retinaface/layers/functions/prior_box.py": "from support.guardrail_models import PriorBox",
    "retinaface/models/retinaface.py": "from support.guardrail_models import RetinaFace",
    "retinaface/utils/nms/py_cpu_nms.py": "py_cpu_nms = lambda boxes, _: list(range(len(boxes)))",
}


class PriorBox:
    def __init__(self, cfg, image_size):
        pass

    def forward(self):
        return torch.tensor([[0.25, 0.25, 0.5, 0.5]])


class RetinaFace(torch.nn.Module):
    def __init__(self, cfg=None, phase=None):
        super().__init__()
        self.scores = torch.nn.Parameter(torch.zeros(1, 1, 2))

    def forward(self, frames):
        if frames.shape[-1] == int(os.environ.get("BREAKING_WIDTH", BREAKING_WIDTH)):
            raise RuntimeError("the detector broke")
        return torch.zeros(1, 1, 4), self.scores, torch.zeros(1, 1, 10)


def install(folder):
    """Write them, and return the environment in which a process finds them and no network."""
    for name, source in _MODULES.items():
        _write(folder / "modules" / name, source)
    guardrail = snapshot(folder, "nvidia/Cosmos-1.0-Guardrail")
    for kind, word in dict(
        custom=f"{LISTED}\n{JOINED}", whitelist="cart\nflat", exact_match=EXACT, nltk_data=""
    ).items():
        _write(guardrail / "blocklist" / kind / "words", word)
    _write(weights := guardrail / "face_blur_filter/Resnet50_Final.pth", "")
    torch.save({"scores": torch.tensor([[[0.0, 1.0]]])}, weights)
    _save_judge(snapshot(folder, "Qwen/Qwen3Guard-Gen-0.6B"))
    places = folder / "modules", PACKAGE, Path(__file__).parents[1], os.environ.get("PYTHONPATH")
    path = os.pathsep.join(map(str, filter(None, places)))
    return {"PYTHONPATH": path, "HF_HOME": folder, "HF_HUB_OFFLINE": 1}


def snapshot(folder, model, source=None):
    """A model's folder in the hub's cache."""
    root, commit = folder / "hub" / f"models--{model.replace('/', '--')}", "0" * 40
    _write(root / "refs/main", commit)
    if source:
        shutil.copytree(source, root / "snapshots" / commit)
    return root / "snapshots" / commit


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _save_judge(folder):
    """Its one layer does nothing: the template picks a token, and the verdict follows it."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

    words = ["end", "fine", UNSAFE, BAFFLING, "Safety: Safe", "Safety: Unsafe", "Hmm"]
    template = (
        f"{{% set text = messages[0].content %}}{{{{ '{UNSAFE}' if '{UNSAFE}' in text "
        f"else '{BAFFLING}' if '{BAFFLING}' in text else 'fine' }}}}"
    )
    vocabulary = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "end"))
    PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, eos_token="end", chat_template=template
    ).save_pretrained(folder)
    sizes = dict(vocab_size=7, hidden_size=7, num_hidden_layers=1, intermediate_size=1, head_dim=2)
    model = Qwen3ForCausalLM(Qwen3Config(**sizes, eos_token_id=0)).requires_grad_(False)
    for parameter in model.model.layers.parameters():
        parameter.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(7))
    model.lm_head.weight.copy_(torch.eye(7)[:, [0, 4, 5, 6, 0, 0, 0]])
    model.save_pretrained(folder)
