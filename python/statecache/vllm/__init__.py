"""Two ways into vLLM, which loads either by name: a KV connector, and a tier for its offloading connector.

docs/vllm.md has the flags.
"""

from . import _releases

# Before any other import of vLLM's names, so that a release without one gets a message that says why.
_releases.check()

from ._connector import StatecacheConnector  # noqa: E402
from ._tier import StatecacheTier  # noqa: E402

__all__ = ["StatecacheConnector", "StatecacheTier"]
