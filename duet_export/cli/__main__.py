"""This lets `python -m duet_export.cli` run the command line."""

from duet_export.cli import main

main()
