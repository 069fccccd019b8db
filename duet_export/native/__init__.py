"""A model's folded weights as C, and that C as a library.

The model itself is hand-written C, which starts at `c/forecast.h`. Python writes only what differs
from model to model: each module of `blocks/` lists one block's sizes, weights and buffers.
"""
