"""What Keras's loader does not offer under a public name.

`model_files/` keeps its entries in Keras's files with it, and the commands open models.
"""

from typing import IO, Any

from keras.src.saving import saving_lib


def load_in_safe_mode(file: IO[bytes] | str) -> Any:
    """`keras.saving.load_model` in safe mode, whatever the file's or folder's name ends in."""
    return saving_lib.load_model(file, safe_mode=True)


def entry_beside(store: Any, name: str) -> Any | None:
    """Opens a further entry below the one that `store` has open, which it leaves for good.

    Keras loads only the entries that its objects ask for. None if `store` is no file's.
    """
    if not isinstance(store, saving_lib.H5IOStore):
        return None
    path = "/".join(filter(None, [store._h5_entry_path, name]))
    return store.make(path) if store.mode == "w" else store.get(path)


def saved_name(store: Any, child: str = "") -> str:
    """The name of the object whose entry `store` has open, or of a child; "" if there is none."""
    try:
        path = "/".join(filter(None, [store._h5_entry_path, child, "vars"]))
        return str(store.h5_file[path].attrs["name"])
    except (AttributeError, KeyError):
        return ""
