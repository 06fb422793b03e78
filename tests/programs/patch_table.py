"""Prints the table of patch points for `docs/architecture.md`."""

import collections

from kerasmp._keras.contract import CLAUSES


def patch_table():
    names = collections.defaultdict(dict)
    for clause in CLAUSES:
        for name in clause.patches.replace("?", "").split():
            names[clause.owner][name] = None
    rows = [f"| {owner} | `{' '.join(own)}` |" for owner, own in names.items()]
    return "\n".join(["| Owner | Names |", "| --- | --- |", *rows])


if __name__ == "__main__":
    print(patch_table())
