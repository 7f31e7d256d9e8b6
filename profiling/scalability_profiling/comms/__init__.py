"""DeepSpeed's communication logger and its helpers, for any PyTorch job."""

from scalability_profiling.comms.helpers import (
    calc_bw_log,
    convert_size,
    get_caller_func,
    get_debug_log_name,
    get_default_args,
    get_msg_size_from_args,
    get_tensor_kwarg,
    get_tensor_position,
    print_rank_0,
)
from scalability_profiling.comms.logger import CommsLogger

__all__ = [
    "CommsLogger",
    "calc_bw_log",
    "convert_size",
    "get_caller_func",
    "get_debug_log_name",
    "get_default_args",
    "get_msg_size_from_args",
    "get_tensor_kwarg",
    "get_tensor_position",
    "print_rank_0",
]
