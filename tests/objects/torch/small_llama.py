"""A small Llama, with and without LoRA, for the tests of modules."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import hyperpar as hp

TOKENS = torch.arange(24).reshape(2, 12) * 5 % 31
ROTARY_BUFFERS = ("model.rotary_emb.inv_freq", "model.rotary_emb.original_inv_freq")


def llama(seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=31, initializer_range=0.2, use_cache=False, **sizes, **options))


def on_meta():
    with torch.device("meta"):
        return llama()


def with_lora(model, seed, **options):
    torch.manual_seed(seed)
    return get_peft_model(model, LoraConfig(r=3, target_modules=["q_proj", "v_proj"], **options))


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def adam(model, *, with_frozen=False):
    return torch.optim.AdamW([own for own in model.parameters() if with_frozen or own.requires_grad], lr=0.01)


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(input_ids=TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def load(path, state, **options):
    reports = []
    hp.load(path, state, on_report=reports.append, **options)
    return reports[0]
