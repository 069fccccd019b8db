"""A bridge."""

from duet_core.preparation.choice import NO_ROUTER as NO_ROUTER
