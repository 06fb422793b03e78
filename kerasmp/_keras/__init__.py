"""Holds all code that reads Keras's private names or changes Keras's objects.

Start at `interception.py`. `contract.py` lists every private name, so when a release of Keras moves
one, this is the only folder to change.
"""
