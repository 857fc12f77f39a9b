"""Optional: a peft adapter's config."""

from .lora import adapter_config

__all__ = ["adapter_config"]
