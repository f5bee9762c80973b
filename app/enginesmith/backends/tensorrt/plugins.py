"""Plugins are native code, so they load only from the folder that the operator names."""

import ctypes
import functools
from pathlib import Path

from enginesmith.backends.interface import LoadError
from enginesmith.backends.tensorrt.edition import trt
from enginesmith.backends.tensorrt.messages import MESSAGES


@functools.cache
def load_plugins(folder: Path | None) -> None:
    trt.init_libnvinfer_plugins(MESSAGES, "")
    if folder is None:
        return
    if not folder.is_dir():
        raise LoadError(f"ENGINESMITH_PLUGIN_DIR names {folder}, which is not a folder.")
    for path in sorted(folder.glob("*.so")):
        # Older plugins register themselves when loaded; newer ones export their creators.
        try:
            library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise LoadError(f"The plugin library {path.name} cannot be loaded: {error}") from None
        if hasattr(library, "getCreators") and not trt.get_plugin_registry().load_library(
            str(path)
        ):
            raise LoadError(f"TensorRT refuses the plugin {path.name}: {MESSAGES.take_errors()}")
