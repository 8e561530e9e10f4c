"""Durable pydantic-ai agents: `Agent(model, name="support", capabilities=[Durability()])`."""

from queue_runtime.errors import ConfigurationError, how_to_install

try:
    import pydantic_ai  # noqa: F401
except ImportError as error:
    raise ConfigurationError(f"durable agents need: {how_to_install('pydantic-ai')}") from error

from queue_runtime.pydantic_ai.durability import Durability
from queue_runtime.pydantic_ai.waits import Approval, ApprovalRequest, resolve, resolve_sync

__all__ = ["Approval", "ApprovalRequest", "Durability", "resolve", "resolve_sync"]
