"""Finding a model without settings: candidates, their blend, and one student of it."""
