"""Gives access to the parts of Keras's saving and loading that have no public name."""

from typing import IO, Any

from kerasmp._keras import contract

_load_model = contract.imported("keras.src.saving.saving_lib", "load_model")
_Store = contract.imported("keras.src.saving.saving_lib", "H5IOStore")


def load_in_safe_mode(file: IO[bytes] | str) -> Any:
    """Loads a model in safe mode, whatever the suffix of the file or folder is."""
    return _load_model(file, safe_mode=True)


def entry_beside(store: Any, name: str) -> Any | None:
    """Opens an entry below the one that `store` has open, or returns None if `store` is no file.

    Keras loads only the entries that its objects ask for, so it ignores this one. Afterwards
    `store` points at the new entry, and no longer at the old.
    """
    if not isinstance(store, _Store):
        return None
    contract.require("H5IOStore", store)
    path = "/".join(filter(None, [store._h5_entry_path, name]))
    return store.make(path) if store.mode == "w" else store.get(path)


def saved_name(store: Any, child: str = "") -> str:
    """Returns the saved name of the object whose entry `store` has open, or of one of its children.

    The result is "" if the file has no such name.
    """
    if not isinstance(store, _Store):
        return ""
    contract.require("H5IOStore", store)
    entry = store.h5_file.get("/".join(filter(None, [store._h5_entry_path, child, "vars"])))
    return "" if entry is None else str(entry.attrs.get("name", ""))
