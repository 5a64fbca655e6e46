"""llama-cpp-python with a packed cache."""

import ctypes
import functools
import importlib.metadata
import os
import subprocess
import sys
import threading
from typing import Any
from unittest import mock

import llama_cpp

from turboquant._library import Error, library, type_number

TYPE_COUNT, MOST_DEVICES, F16, ALL_LAYERS = 7, 64, 1, 999

_lock = threading.Lock()


def _type_name(number: int) -> str:
    return str(library.tq_type_name(number).decode())


def _ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Windows finds a function only in the module that has it."""
    where = ctypes.CDLL("ggml-base.dll" if sys.platform == "win32" else None)
    return ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", where))


def _load_plugin() -> int | None:
    files = importlib.metadata.files("turboquant") or []
    (plugin,) = (file for file in files if file.name.startswith("libturboquant-plugin."))
    names = [_type_name(number) for number in range(TYPE_COUNT)]
    os.environ["TURBOQUANT_DEVICES"] = ",".join(f"{keys}-{values}" for keys in names for values in names)
    os.environ.setdefault("TURBOQUANT_SEQUENCES", "1")
    # The plug-in finds ggml among the process's global symbols, and llama_cpp keeps them local.
    ctypes.CDLL(llama_cpp.llama_cpp._lib._name, ctypes.RTLD_GLOBAL)
    llama_cpp.llama_backend_init()
    # Not through ggml_backend_load: other models in this process would then take our devices for GPUs.
    start = ctypes.CFUNCTYPE(ctypes.c_void_p)(("ggml_backend_init", ctypes.CDLL(str(plugin.locate()))))
    registry: int | None = start()
    return registry


def _passes_self_test() -> bool:
    command = [sys.executable, "-c", "import turboquant.llama as module; module._load_plugin()"]
    run = subprocess.run(command, env=os.environ | {"TURBOQUANT_SELF_TEST": "CPU"}, capture_output=True, check=False)
    return b"turboquant-passed" in run.stderr


@functools.cache
def _device_lister() -> Any:
    registry = _load_plugin()
    if not registry and _passes_self_test():
        os.environ["TURBOQUANT_TRUSTED_GGML"] = _ggml("version", ctypes.c_char_p)().decode()
        registry = _load_plugin()
    if not registry:
        raise Error("this llama-cpp-python cannot load the plug-in; install llama-cpp-python==0.3.38")
    find = _ggml("backend_reg_get_proc_address", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_bool, ctypes.c_void_p)
    return signature(find(registry, b"turboquant_list_devices"))


class Llama(llama_cpp.Llama):  # type: ignore[misc]
    """Takes the arguments of llama_cpp.Llama, and the cache's types. `n_gpu_layers` is 0, or -1 for all."""

    def __init__(
        self, model_path: str, *, cache_type_k: str = "turbo4", cache_type_v: str = "turbo4", **options: Any
    ) -> None:
        self.cache_type_k, self.cache_type_v = (_type_name(type_number(name)) for name in (cache_type_k, cache_type_v))
        self._gpu_layers = options.get("n_gpu_layers", 0)
        if 0 < self._gpu_layers < ALL_LAYERS:
            raise ValueError("a partial offload would leave some layers uncompressed; use n_gpu_layers=0 or -1")
        if not options.get("offload_kqv", True) or not options.get("flash_attn", True):
            raise ValueError("a packed cache needs offload_kqv and flash_attn; drop those arguments")
        if options.get("type_k") not in (None, F16) or options.get("type_v") not in (None, F16):
            raise ValueError("type_k and type_v would leave the cache to llama.cpp; use cache_type_k and cache_type_v")
        if options.get("split_mode", llama_cpp.LLAMA_SPLIT_MODE_LAYER) > llama_cpp.LLAMA_SPLIT_MODE_LAYER:
            raise ValueError("a packed cache is split by layers only; drop split_mode")
        self._devices = (ctypes.c_void_p * (MOST_DEVICES + 1))()
        with _lock:
            pair = f"{self.cache_type_k}-{self.cache_type_v}"
            _device_lister()(pair.encode(), self._gpu_layers != 0, self._devices)
            # llama_cpp.Llama has no argument for devices.
            defaults = llama_cpp.llama_model_default_params()
            defaults.devices = ctypes.addressof(self._devices)
            with mock.patch.object(llama_cpp.llama_cpp, "llama_model_default_params", lambda: defaults):
                super().__init__(model_path, **options | {"n_gpu_layers": -1, "flash_attn": True})

    def close(self) -> None:
        if hasattr(self, "_stack"):  # a refused argument leaves nothing to close
            super().close()

    def __getstate__(self) -> dict[str, Any]:
        ours = {"cache_type_k": self.cache_type_k, "cache_type_v": self.cache_type_v, "n_gpu_layers": self._gpu_layers}
        return {**super().__getstate__(), **ours}
