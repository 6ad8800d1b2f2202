"""A release of torch may drop its private names. The results must stay."""

import re
from pathlib import Path
from types import SimpleNamespace

import torch

from lengthwise import torch_private
from tests import zoo


def test_without_them_the_slow_paths_give_the_same(monkeypatch):
    model, prompt = zoo.model("attention-last"), zoo.tokens(2, 5)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(prompt, **options).logits
    monkeypatch.setattr(torch_private, "torch", SimpleNamespace(compiler=torch.compiler))
    monkeypatch.setattr(torch_private, "torch_modules", None)
    assert (torch_private.is_traced(), torch_private.has_global_hooks()) == (True, True)
    assert torch_private.has_hooks(SimpleNamespace())
    zoo.close(model.generate(prompt, **options).logits, wanted)
    values = [torch.ones(2), torch.ones(3)]
    torch_private.update_each("sub_", values, [torch.ones(2), torch.zeros(3)], alpha=3)
    assert torch.cat(values).tolist() == [-2, -2, 1, 1, 1]


def test_they_stand_in_one_file():
    private = r"\btorch(\.\w+)*\._[A-Za-z]|from torch\S* import _|\._\w+_hooks\b|unittest"
    files = Path(torch_private.__file__).parent.rglob("*.py")
    assert [f.name for f in files if re.search(private, f.read_text("utf-8"))] == [
        "torch_private.py"
    ]
