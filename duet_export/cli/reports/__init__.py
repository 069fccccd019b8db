"""Each command's report as lines of text. With --json, the report is printed as it is instead."""
