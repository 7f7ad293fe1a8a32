"""The states that are measured, as float32 shapes by name."""

Shapes = dict[str, tuple[int, ...]]


def transformer(width: int = 1024, layers: int = 14, vocabulary: int = 32000) -> Shapes:
    hidden = 7 * width // 2
    shapes: Shapes = {"embedding": (vocabulary, width), "norm": (width,)}
    for layer in range(layers):
        own: Shapes = dict.fromkeys(("query", "key", "value", "out"), (width, width))
        own |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        own |= dict.fromkeys(("attention_norm", "mlp_norm"), (width,))
        shapes |= {f"layer{layer}_{name}": shape for name, shape in own.items()}
    return shapes


def small_tensors(count: int = 5000) -> Shapes:
    return {f"tensor{number}": (64, 64) for number in range(count)}


WORKLOADS = {"transformer": transformer(), "small": small_tensors(), "single": {"matrix": (16384, 16384)}}
TITLES = {"transformer": "1 GB transformer", "small": "5,000 small tensors", "single": "one 1 GB tensor"}
