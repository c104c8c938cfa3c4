"""A run's model, ready for use."""

from dataclasses import dataclass

import torch

from elastic_gpt.errors import UserError
from elastic_gpt.model.gpt import GPT
from elastic_gpt.model.source import Source
from elastic_gpt.run.folder import Run
from elastic_gpt.run.snapshots import Snapshot
from elastic_gpt.tokenizer import Tokenizer


@dataclass(frozen=True)
class Trained:
    run: Run
    snapshot: Snapshot
    tokenizer: Tokenizer
    model: GPT  # in eval mode, without gradients


def load_trained(source: Source, device: str = "cpu") -> Trained:
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("torch finds no GPU on this machine; use --device cpu")
    description = source.run.description
    tokenizer = Tokenizer.from_json(source.run.tokenizer_json())
    snapshot, weights = source.read()
    model = GPT(description.config.model, description.vocab_size)
    model.load_state_dict({name: torch.from_numpy(weights[name]) for name in weights}, assign=True)
    return Trained(source.run, snapshot, tokenizer, model.to(device).eval().requires_grad_(False))
