"""Import Paddle so that it uses every core, the CPU's fastest instructions, and its own card."""

import ctypes
import logging
import os
import warnings
from contextlib import suppress

from nlpkit.helpers.cores import thread_count
from nlpkit.plugins.backends.host import cpu_flags, mkl_cpu_type

SELECTED_CARD = "FLAGS_selected_gpus"


def _count_cards() -> int:
    """Ask the driver, which touches no card."""
    count = ctypes.c_int()
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


# Paddle selects a card as it is imported, and exits if there is no such card. Its own launcher sets
# this variable. Under any other, every process would begin on card 0.
if (_rank := os.environ.get("LOCAL_RANK", "")).isdigit() and int(_rank) < _count_cards():
    os.environ.setdefault(SELECTED_CARD, _rank)

if _cpu_type := mkl_cpu_type(cpu_flags()):
    os.environ.setdefault("MKL_DEBUG_CPU_TYPE", _cpu_type)

os.environ.setdefault("GLOG_minloglevel", "2")  # errors only

# Importing Paddle warns about any OMP_NUM_THREADS but 1, then sets it for the whole process.
_threads = thread_count()
_users_setting = os.environ.pop("OMP_NUM_THREADS", None)
# It also takes over the root logger, which would print every library's messages.
_root = logging.getLogger()
_level, _handlers = _root.level, list(_root.handlers)
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", message="No ccache found")
    import paddle
    from paddle.device.cuda.graphs import CUDAGraph
    from paddle.nn.functional.flash_attention import flash_attn_unpadded
_root.setLevel(_level)
_root.handlers = _handlers
os.environ.pop("OMP_NUM_THREADS", None)
if _users_setting is not None:
    os.environ["OMP_NUM_THREADS"] = _users_setting
paddle.base.core.set_num_threads(_threads)

__all__ = ["SELECTED_CARD", "CUDAGraph", "flash_attn_unpadded", "paddle"]
