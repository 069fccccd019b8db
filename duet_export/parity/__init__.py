"""The gates. They take a LoadedModel, and know no backend."""
