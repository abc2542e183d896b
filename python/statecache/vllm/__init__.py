"""A KV connector for vLLM, which loads it by name. docs/vllm.md has the flag."""

from ._connector import StatecacheConnector

__all__ = ["StatecacheConnector"]
