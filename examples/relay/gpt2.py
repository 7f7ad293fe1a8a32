"""What the stages share: where the model comes from, its parameters' shapes, and how a stage reports."""

import json
from pathlib import Path

import hyperpar as hp

HUB_NAME = "distilbert/distilgpt2"
EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"  # tied
SHOWN = "transformer.h.0.attn.c_attn.weight"
REPORT = "report.json"


def fetch(scratch: Path, *, small: bool) -> Path:
    """A folder with the model in Hugging Face's format."""
    reason = "as asked"
    if not small:
        from huggingface_hub import hf_hub_download

        print(f"Model: {HUB_NAME} (350 MB, downloaded once)", flush=True)
        try:
            files = [hf_hub_download(HUB_NAME, name) for name in ("config.json", "tokenizer.json", "model.safetensors")]
            return Path(files[0]).parent
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            reason = f"because {HUB_NAME} could not be downloaded ({type(error).__name__})"
    print(f"Model: a small local GPT-2 with random weights, {reason}", flush=True)
    from transformers import GPT2Config, GPT2LMHeadModel, set_seed

    set_seed(0)
    config = GPT2Config(vocab_size=101, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(scratch)
    return scratch


def parameter_shapes(folder: str) -> dict[str, tuple[int, ...]]:
    """The model as JAX and MindSpore declare it, without the tied head."""
    config = json.loads(Path(folder, "config.json").read_text())
    width = config["n_embd"]
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    layers = {f"h.{index}.{name}": shape for index in range(config["n_layer"]) for name, shape in block.items()}
    shapes = {EMBEDDING: (config["vocab_size"], width), "transformer.wpe.weight": (config["n_positions"], width)}
    for name, shape in (layers | {"ln_f": (width,)}).items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[-1:]}
    return shapes


def report(work: str, example: object, *lines: str) -> None:
    """Leaves lines for run.py to show, after one on which rank holds what of the tensor `example`. Collective."""
    platform = hp.get_platform()
    view = platform.view_tensor(example)
    held = platform.all_gather_object(" and ".join(map(str, view.boxes)))
    if platform.get_rank() == 0:
        holdings = [f"  rank {rank} holds {boxes}" for rank, boxes in enumerate(held)]
        Path(work, REPORT).write_text(json.dumps([f"{SHOWN} {list(view.shape)}", *holdings, *lines]))


def saved(path: str) -> str:
    sizes = [file.stat().st_size for file in Path(path).rglob("*.safetensors")]
    return f"saved {sum(sizes) / 1e6:,.1f} MB in {len(sizes)} data files"
