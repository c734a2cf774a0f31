"""The language model: loading, prompts, the prefix tree and sampling."""

__all__: list[str] = []
