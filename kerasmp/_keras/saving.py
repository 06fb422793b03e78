"""What Keras's loader does not offer under a public name."""

from typing import IO, Any

from kerasmp._keras import contract

_load_model = contract.imported("keras.src.saving.saving_lib", "load_model")
_Store = contract.imported("keras.src.saving.saving_lib", "H5IOStore")


def load_in_safe_mode(file: IO[bytes] | str) -> Any:
    """`keras.saving.load_model` in safe mode, whatever the file's or folder's name ends in."""
    return _load_model(file, safe_mode=True)


def entry_beside(store: Any, name: str) -> Any | None:
    """Opens a further entry below the one that `store` has open, which it leaves for good.

    Keras loads only the entries that its objects ask for. None if `store` is no file's.
    """
    if not isinstance(store, _Store):
        return None
    contract.require("H5IOStore", store)
    path = "/".join(filter(None, [store._h5_entry_path, name]))
    return store.make(path) if store.mode == "w" else store.get(path)


def saved_name(store: Any, child: str = "") -> str:
    """The name of the object whose entry `store` has open, or of a child; "" if there is none."""
    if not isinstance(store, _Store):
        return ""
    contract.require("H5IOStore", store)
    entry = store.h5_file.get("/".join(filter(None, [store._h5_entry_path, child, "vars"])))
    return "" if entry is None else str(entry.attrs.get("name", ""))
