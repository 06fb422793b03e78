"""What Keras's loader does not offer under a public name."""

from typing import IO, Any

from keras.src.saving import saving_lib


def load_in_safe_mode(file: IO[bytes] | str) -> Any:
    """`keras.saving.load_model` in safe mode, whatever the file's or folder's name ends in."""
    return saving_lib.load_model(file, safe_mode=True)


def saved_name(store: Any, child: str = "") -> str:
    """The name of the object whose entry `store` has open, or of a child; "" if there is none."""
    try:
        path = "/".join(filter(None, [store._h5_entry_path, child, "vars"]))
        return str(store.h5_file[path].attrs["name"])
    except (AttributeError, KeyError):
        return ""
