"""Loads distilgpt2 into a Flax model made of stock layers, trains it a little, and hands it back to transformers."""

from pathlib import Path

import click
import numpy as np
import optax
import torch
from flax import nnx
from relay.gpt2 import fetch
from round_trip_model import GPT2, RULES
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import hyperpar as hp

TEXT = "Stop a training job anywhere, and resume it anywhere. A model may leave its framework, and come back again."
TOLERANCE = 1e-4  # of the largest logit, for float32 sums in another order


def tokens_for(folder: Path, config) -> np.ndarray:
    tokenizer_file = folder / "tokenizer.json"
    if not tokenizer_file.exists():
        return np.random.default_rng(0).integers(config.vocab_size, size=(2, config.n_positions))
    return np.array([PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file)).encode(TEXT)])


def compare(model: GPT2, folder: Path, tokens: np.ndarray) -> None:
    """Checks that transformers finds every weight in the folder, and computes the Flax model's logits from them."""
    reference, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if loading["missing_keys"]:
        raise click.ClickException(f"transformers misses {sorted(loading['missing_keys'])}")
    with torch.no_grad():
        expected = reference(torch.from_numpy(tokens)).logits.numpy()
    difference = np.abs(np.asarray(model(tokens)) - expected).max()
    largest = np.abs(expected).max()
    click.echo(f"   No weight is missing. The logits reach {largest:.3g}, and differ by at most {difference:.1e}.")
    if not difference <= TOLERANCE * largest:
        raise click.ClickException("that is more than the allowance for rounding")


@nnx.jit
def train_step(model: GPT2, optimizer: nnx.Optimizer, tokens: np.ndarray):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@click.command(help=__doc__)
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--steps", type=click.IntRange(2), default=10, show_default=True)
@click.option("--small", is_flag=True, help="Use a small random model, which needs no download.")
def main(out: Path, steps: int, small: bool) -> None:
    if out.exists() and any(out.iterdir()):
        raise click.UsageError(f"{out} is not empty; name a new folder")
    start = fetch(out / "start", small=small)
    config = AutoConfig.from_pretrained(start)
    tokens = tokens_for(start, config)

    click.secho("1. From transformers' files into Flax", bold=True)
    model = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))
    hp.load(start, model, rules=RULES, on_report=lambda report: click.echo(f"   auto chose {len(report.rules)} rules."))
    compare(model, start, tokens)

    click.secho("2. Training in Flax", bold=True)
    optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param)
    losses = [float(train_step(model, optimizer, tokens)) for _ in range(steps)]
    click.echo(f"   In {steps} steps, the loss goes from {losses[0]:.3f} to {losses[-1]:.3f}.")
    hp.save(out / "checkpoint", {"model": model, "optimizer": optimizer})

    click.secho("3. Back to transformers", bold=True)
    hp.convert(out / "checkpoint", out / "hf", to="hf", select="model", rules=RULES, assets=start)
    compare(model, out / "hf", tokens)
    click.echo(f"transformers opens the trained model in {out / 'hf'}.")


if __name__ == "__main__":
    main()
