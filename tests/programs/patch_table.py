"""Prints the table of patch points for `docs/architecture.md`."""

from kerasmp._keras.contract import CLAUSES


def patch_table():
    rows = [
        f"| {clause.owner}{f' ({clause.only})' if clause.only else ''} "
        f"| `{clause.patches.replace('?', '')}` | {clause.purpose} |"
        for clause in CLAUSES
        if clause.patches
    ]
    return "\n".join(["| Owner | Names | For |", "| --- | --- | --- |", *rows])


if __name__ == "__main__":
    print(patch_table())
