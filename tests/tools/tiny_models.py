"""Any family of transformers, made tiny. Its sizes differ from one another, so that no mix-up of dims goes unseen."""

import re

import safetensors.numpy
import torch
import transformers

import hyperpar as hp

TOKENS = torch.arange(2, 14).reshape(2, 6)

_SIZES = {
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth": 2,
    r"num_key_value_heads": 2,
    r"(num_|n_)(attention_)?heads?|(encoder|decoder)(_num)?_attention_heads": 4,
    r"(\w*vision_|text_|out_)?hidden_size|d_model|n_embd|embed_dim|dim|embedding_size": 32,
    r"head_dim|d_kv": 8,
    r"\w*intermediate_size\w*|\w*ffn_dim|d_ff|ffn_hidden_size|hidden_dim": 24,
    r"num_experts_per_tok|moe_k|moe_topk": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"vocab_size\w*": 50,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
    r"image_size": 32,
}


def _shrunk(settings):
    result = {}
    for key, value in settings.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, str(key))), None)
        if isinstance(value, dict):
            value = _shrunk(value)
        elif type(value) is int and size is not None:
            value = min(value, size)
        elif isinstance(value, list) and str(key).endswith("layer_types"):
            value = [value[0], value[-1]]
        result[key] = value
    return result


def tiny_config(config_class, **settings):
    return config_class.from_dict(_shrunk(config_class().to_dict()) | settings)


def randomized(model, seed):
    """Biases and norms start as constants, which would hide a swap."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.copy_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def tiny(class_name, seed=0, **settings):
    model_class = getattr(transformers, class_name)
    return randomized(model_class(tiny_config(model_class.config_class, **settings)), seed)


def logits(model):
    inputs = {"input_ids": TOKENS}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.linspace(-1, 1, 3 * 32 * 32).reshape(1, 3, 32, 32)}
    elif model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    with torch.no_grad():
        return model(**inputs)[0]


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def contents(path, prefix=""):
    """The shape and the bytes of each tensor under a prefix."""
    stored = hp.read(path)
    tensors = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
    return {name: (tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def published_contents(folder):
    """The same for what `save_pretrained` wrote, as safetensors itself reads it."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    return {name: (tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def train_step(model, optimizer):
    optimizer.zero_grad()
    loss = model(input_ids=TOKENS, labels=TOKENS).loss
    loss.backward()
    optimizer.step()
    return loss.item()
