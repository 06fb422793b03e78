"""Holds the stages that a plan puts on a layer or a model, and their helpers.

They recompute layers, chunk the loss, multiply with LoRA and quantized weights, cast results, and
save all that correctly. `plan/layer_stages.py` says which layer gets which.
"""
