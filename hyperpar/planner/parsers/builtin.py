"""The config parsers that come with hyperpar."""

from hyperpar.planner.parsers import huggingface, maxtext, megatron, mindformers, mindspeed, torchtitan
from hyperpar.planner.parsers.config import Parser

# The first parser that recognises a file reads it. MindSpeed-MM's is last, since it takes any table that has sizes.
PARSERS = [
    Parser("MindFormers", mindformers.recognises, mindformers.parse),
    Parser("torchtitan", torchtitan.recognises, torchtitan.parse),
    Parser("MaxText", maxtext.recognises, maxtext.parse),
    Parser("Megatron flags", megatron.recognises, megatron.parse),
    Parser("Hugging Face", huggingface.recognises, huggingface.parse),
    Parser("MindSpeed-MM", mindspeed.recognises, mindspeed.parse),
]
