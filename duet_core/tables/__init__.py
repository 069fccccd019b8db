"""Users' files and frames, to and from a Table on a regular time grid. No torch."""
