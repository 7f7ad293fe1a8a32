"""GPT-2 from Flax's stock layers, and the rules that relate it to transformers' files."""

from flax import nnx

from hyperpar.checkpoint.rules import Fuse, Rename

# "auto" covers the layers' conventions, and which way GPT-2 stores its matrices. Only the modules' names are left.
RULES = [
    "auto",
    Fuse(["attention.query", "attention.key", "attention.value"], "attn.c_attn"),
    Rename("attention.out", "attn.c_proj"),
    Rename("attention_norm", "ln_1"),
    Rename("mlp_norm", "ln_2"),
    Rename("up", "mlp.c_fc"),
    Rename("down", "mlp.c_proj"),
    Rename("blocks", "transformer.h"),
    Rename("tokens", "transformer.wte"),
    Rename("positions", "transformer.wpe"),
    Rename("final_norm", "transformer.ln_f"),
]


class Block(nnx.Module):
    def __init__(self, config, rngs):
        width = config.n_embd
        self.attention_norm = nnx.LayerNorm(width, epsilon=config.layer_norm_epsilon, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(config.n_head, width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=config.layer_norm_epsilon, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class GPT2(nnx.Module):
    def __init__(self, config, rngs):
        self.tokens = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.positions = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.n_layer)])
        self.final_norm = nnx.LayerNorm(config.n_embd, epsilon=config.layer_norm_epsilon, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions.embedding[: tokens.shape[-1]]
        mask = nnx.make_causal_mask(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.tokens.attend(self.final_norm(x))
