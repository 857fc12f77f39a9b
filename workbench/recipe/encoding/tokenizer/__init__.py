from .named import open_tokenizer

__all__ = ["open_tokenizer"]
