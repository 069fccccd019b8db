"""From a user's table to windows and scores. Nothing here imports torch."""
