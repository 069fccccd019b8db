"""The second stage of reading turns the text in a column's cells into numbers and times."""
