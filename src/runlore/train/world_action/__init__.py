"""A model that imagines frames and chooses actions together, and a policy that acts with it."""

from runlore.train.world_action.acting import Policy
from runlore.train.world_action.model import WorldActionModel

__all__ = ["Policy", "WorldActionModel"]
