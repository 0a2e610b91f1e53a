"""`apex.parallel`, on torch.distributed."""

from . import LARC, sync_batchnorm
from .distributed import DistributedDataParallel
from .sync_batchnorm import SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]

# apex's name for its compiled layer's module, which pickled models carry.
_ALIASES = {"parallel.optimized_sync_batchnorm": sync_batchnorm}
