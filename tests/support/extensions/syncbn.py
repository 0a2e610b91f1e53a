"""Makes apex choose its compiled SyncBatchNorm. No kernel is here, so a call that reaches one fails."""
