"""Decides in which dtype each layer computes, gives that plan to a model, and saves it.

The public calls that make a plan are here too: `convert`, `merge`, `recompute`, `chunk_loss` and
`quantizing`. Start at `layer_plan.py`, and then read `planner.py`.
"""
