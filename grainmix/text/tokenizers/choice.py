"""The former name of `load`."""

from grainmix.text.tokenizers.builtin import ByteTokenizer
from grainmix.text.tokenizers.load import TokenizerLike, load_tokenizer

__all__ = ["ByteTokenizer", "TokenizerLike", "load_tokenizer"]
