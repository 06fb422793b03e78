"""All that reads Keras's private names or changes its objects. Start at `interception.py`.

When a Keras release moves a name, this is the folder to mend, and `contract.py` lists them all.
"""
