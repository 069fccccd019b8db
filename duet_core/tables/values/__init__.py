"""The second stage of reading turns the text in a column's cells into numbers and times.

It starts at `numbers.to_numbers` and `dates.to_timestamps`.
"""
