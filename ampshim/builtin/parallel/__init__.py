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

# Models that were pickled under apex name this module, in which apex keeps its compiled SyncBatchNorm.
_ALIASES = {"parallel.optimized_sync_batchnorm": sync_batchnorm}
