"""Runs and trains a small model of transformers, with or without adapters."""

import torch

from tests.tools.small_llama import TOKENS


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS[:2]).logits


def train(model, optimizer):
    """Returns the losses of two steps."""
    losses = []
    for batch in TOKENS[:8].split(4):
        loss = model.train()(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
