"""An object with a `state_dict`, and contents in which tensors and plain values alternate."""


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


def mixture(make_tensor):
    return {
        "web": make_tensor(2),
        "code": None,
        "books": make_tensor(3),
        "nested": {"z": make_tensor(1), "y": 1, "x": {"c": make_tensor(1), "b": "text", "a": make_tensor(1)}},
        "listed": [{"q": make_tensor(1), "p": 2.5}],
        "count": 7,
    }


def key_order(value):
    if isinstance(value, dict):
        return [(key, key_order(child)) for key, child in value.items()]
    return [key_order(child) for child in value] if isinstance(value, list) else None
