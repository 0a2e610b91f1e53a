"""All that ampshim changes in torch, apex and Python. Patches that are due at one moment are made in this order.

`install`, `status`, `skip=`, docs/patches.md and the test of private names all read this table.
"""

from __future__ import annotations

import torch.distributed

from ..base.compat import OLDEST_FOR_BUILTIN, TORCH
from .rows import Engine, Fix, How, Patch, When

APEX = Engine("apex")
BUILTIN = Engine("builtin", ("disable_casts", "wrappers", "rnn", "registration", "model", "optimizer", "loss_scale"))
# On torch 1.6 with no apex, only torch is repaired.
NO_ENGINE = Engine(None)
BOTH, ALL = (APEX, BUILTIN), (APEX, BUILTIN, NO_ENGINE)
PLAIN, BODY, VALUE, CUSTOM = How.PLAIN, How.BODY, How.VALUE, How.CUSTOM
_OPS = "torch:_VF _C._nn Tensor nn.functional"

# fmt: off
TABLE = (
    Fix("built-in engine", [BUILTIN], None, [
        Patch("sys:modules", "installer.supply:provide_amp",
              "`apex.amp` is ampshim's, also in modules that had already imported the real one.", CUSTOM),
        Patch(_OPS + " ops.aten", "builtin._engine.levels:install_rules",
              "Autocast stays on. Kernels on its dispatch keys apply the cast rules, and guards the rest of them.",
              CUSTOM, When.O1),
        Patch("torch.autograd:_engine_run_backward", "builtin._engine.backward:without_casts",
              "Autocast is off in a backward pass, where it would cast autograd's own formulas.", PLAIN, When.O1),
        Patch("torch.autograd.function:BackwardCFunction.apply BackwardCFunction.apply_boxed",
              "builtin._engine.backward:with_casts", "Autocast is on in a custom Function's backward.", PLAIN, When.O1),
        Patch("torch:Tensor.register_hook", "builtin._engine.backward:register_hook",
              "Autocast is on in a tensor's hook.", PLAIN, When.O1),
        Patch("torch.nn:Module._get_backward_hooks", "builtin._engine.backward:get_backward_hooks",
              "Autocast is on in a module's backward hook.", PLAIN, When.O1),
        Patch("torch._functorch.apis:vmap_impl", "builtin._engine.o1.kernels:tell_of_vmap",
              "Before torch 2.9, a warning says that the rules do not hold under `vmap`.", PLAIN, When.O1,
              needed=TORCH < (2, 9)),
        Patch("threading:Thread._bootstrap_inner", "builtin._engine.threads:run_task",
              "Autocast is per thread, so a new thread switches it on.", when=When.O1),
        Patch("concurrent.futures.thread:_WorkItem.run", "builtin._engine.threads:run_task",
              "A pool's threads outlive a level, so each task follows the one in force.", when=When.FIRST_O1),
        Patch("torch:autocast.__enter__", "builtin._engine.o1.rescue:enter_autocast",
              "With autocast off, a layer still takes 16-bit input, and the fp32 rules hold.", VALUE, When.FIRST_O1),
        Patch("torch:autocast.__exit__", "builtin._engine.o1.rescue:exit_autocast",
              "That ends with the block.", VALUE, When.FIRST_O1),
        Patch("torch.nn:Module._apply", "builtin._engine.levels:on_move",
              "Casts on the CPU end when the model has left it. torch has no hook for that.", PLAIN, When.CPU_MODEL),
        Patch("", "builtin._engine.levels:install_registered",
              "The functions that the script gave to `amp.register_*_function` are wrapped.", CUSTOM, When.ANY_LEVEL),
        Patch("torch.nn:RNNBase.flatten_parameters", "core.torch_patches.rnn_modules:flatten_parameters",
              "bf16 weights go into one buffer for cuDNN, as fp16 ones do.", PLAIN, When.BFLOAT16),
        Patch("torch:Tensor.numpy", "builtin._engine.arrays:to_numpy",
              "NumPy has no bf16, so such a tensor gives an fp32 copy.", PLAIN, When.BFLOAT16),
    ]),
    Fix("imports", [APEX], "An older apex fails on torch._six or torch.nn.backends.", [
        Patch("torch:_six", "installer.loading:restore_six",
              "apex 22.03 and older import it. The built-in engine may load such an apex too.", CUSTOM, When.IMPORT),
        Patch("apex.amp.utils:has_func", "repair.imports:has_func",
              "The apex of 2019 asks `torch.nn.backends`, which is gone.", needed="repair.imports:uses_backends"),
        Patch("apex.amp.utils:get_func", "repair.imports:get_func",
              "The apex of 2019 asks `torch.nn.backends` here too.", needed="repair.imports:uses_backends"),
    ], needed="repair.imports:is_outdated"),
    Fix("rules", BOTH, "stft, dot, einsum and many other ops raise on 16-bit or mixed input.", [
        Patch("apex.amp.lists:torch_overrides tensor_overrides functional_overrides", "repair.cast_lists:enter",
              "The added rules are entered in apex's lists.", CUSTOM, only=APEX.name),
        Patch(_OPS, "core.casts.guards:install_all",
              "Guards cast the calls that torch would refuse, in aliases of the ops too.", CUSTOM, When.O2_O3),
        Patch("torch.optim.swa_utils:_group_tensors_by_device_and_dtype",
              "core.casts.policies.arithmetic:group_for_average",
              "An fp32 `AveragedModel` follows 16-bit weights.", PLAIN, When.O2_O3, needed=TORCH >= (2, 1)),
        Patch("torch._dynamo.convert_frame:has_tensor_in_frame", "core.torch_patches.frames:is_worth_compiling",
              "Before torch 2.13, `torch.compile` starts no graph in ampshim's code, where it may raise.", PLAIN,
              needed=(2, 1) <= TORCH < (2, 13), on_import=True),
    ]),
    Fix("disable_casts", [APEX], "'AmpState' object has no attribute 'handle', or casts stay off after an exception.", [
        Patch("apex.amp._amp_state:AmpState.handle", "repair.handles:idle_handle",
              "There is a handle at every level. O1's own shadows this one.", VALUE),
        Patch("apex.amp.handle:disable_casts", "core.casts.regions:disable_casts.__wrapped__",
              "It nests, survives an exception, and holds for its own thread.", BODY),
        Patch("apex.amp.handle:AmpHandle._disable_casts", "repair.handles:disable_casts",
              "It does what `amp.disable_casts` does."),
    ]),
    Fix("wrappers", [APEX],
        "O1 is slow, drops out=, refuses keywords and in-place ops, and crashes on or reuses a stale weight cast.", [
        Patch("apex.amp.wrap:cached_cast", "repair.cast_wrappers:cached_cast",
              "The ops on apex's lists get a faster wrapper, whose casts are never stale."),
        Patch("apex.amp.wrap:promote sequence_promote", "repair.cast_wrappers:promote", "Promotion takes keywords."),
        Patch("apex.amp.wrap:promote_match_arg0", "repair.cast_wrappers:promote_in_place",
              "Promotion in place takes keywords."),
        Patch("apex.amp.wrap:make_cast_wrapper", "repair.cast_wrappers:make_cast_wrapper",
              "`half_function` and `float_function` use the same wrapper as the lists."),
        Patch("apex.amp.wrap:make_promote_wrapper", "repair.cast_wrappers:make_promote_wrapper",
              "`promote_function` uses the same wrapper as the lists."),
        Patch("apex.amp.wrap:err_if_any_half err_if_arg0_half", "repair.cast_wrappers:unless_in_place",
              "`exp_` and its kind are allowed on 16 bits."),
    ]),
    Fix("rnn", [APEX], "At O1, nn.RNN is not cast, and RNN weights that are not in one buffer crash.", [
        Patch("apex.amp.wrap:new_rnn_cast", "repair.rnn_wrappers:new_rnn_cast",
              "Both places where torch.nn looks an RNN kernel up are wrapped, and flat weights stay flat."),
    ]),
    Fix("registration", [APEX],
        "A function registered after amp.initialize is not cast, and a second initialize forgets the rest.", [
        Patch("apex.amp.amp:register_half_function register_bfloat16_function register_float_function "
              "register_promote_function", "repair.registration:register", "A rule holds from when it is registered."),
    ]),
    Fix("model", [APEX], "A copy of a model runs the original's weights, and a model cannot be pickled.", [
        Patch("apex.amp._initialize:check_params_fp32", "repair.model:check_params", "An fp16 buffer is accepted."),
    ]),
    Fix("optimizer", [APEX],
        "Masters drift from the model, schedulers and closures break, and each gradient costs a host sync.", [
        Patch("apex.amp.handle:scale_loss", "repair.optimizer:scale_loss", "It runs ampshim's gradient cycle.", BODY),
        Patch("apex.amp.handle:AmpHandle.scale_loss", "repair.optimizer:handle_scale_loss", "It runs the cycle too."),
        Patch("apex.amp._amp_state:master_params", "repair.optimizer:master_params", "Its argument is checked."),
    ]),
    Fix("loss_scale", [APEX], "The loss scale falls to zero, or amp.state_dict() fails.", [
        Patch("apex.amp.scaler:LossScaler.update_scale", "repair.loss_scale:update_scale", "The scale has a floor."),
        Patch("apex.amp:state_dict load_state_dict", "repair.loss_scale:supply_state_dict",
              "They work with amp off, and exist in the apex of 2019.", CUSTOM),
    ]),
    Fix("native_rnn", ALL, "Under torch 1.6's own autocast, an RNN fails with CUDNN_STATUS_BAD_PARAM.", [
        Patch("torch.nn.modules.rnn:_VF _rnn_impls", "core.torch_patches.rnn_modules:widen_under_autocast",
              "On torch 1.6, half input to an RNN is cast up to its fp32 weights.", CUSTOM),
    ], needed=TORCH == (1, 6)),
    Fix("rnn_input", BOTH, "nn.GRU, nn.LSTM and nn.RNN refuse input whose dtype is not that of their weights.", [
        Patch("torch.nn:RNNBase.check_input", "core.torch_patches.rnn_modules:check_input",
              "Input that a rule is about to cast passes the check.", PLAIN),
    ], needed=TORCH >= (2, 0)),
    Fix("regions", BOTH,
        "disable_casts() and fp32() miss backward passes, recomputations and replicas, or reach other tasks.", [
        Patch("torch.utils.checkpoint:CheckpointFunction.forward", "core.torch_patches.inheritance:reentrant",
              "A checkpoint is recomputed in the region in which it first ran.", PLAIN),
        Patch("torch.utils.checkpoint:_checkpoint_without_reentrant _checkpoint_without_reentrant_generator "
              "_checkpoint_without_reentrant_generator_impl", "core.torch_patches.inheritance:non_reentrant",
              "The same holds with `use_reentrant=False`.", optional=True),
        Patch("torch.autograd.function:BackwardCFunction.__init__", "core.torch_patches.inheritance:mark_functions",
              "The backward of a custom Function, a custom op or compiled code has its forward's region.", VALUE),
        Patch("asyncio:Handle._run", "core.torch_patches.inheritance:run_callback",
              "Each asyncio task has its own regions.", PLAIN),
        Patch("torch.nn:DataParallel.parallel_apply", "core.torch_patches.inheritance:parallel_apply",
              "The replicas' threads take their caller's region."),
        Patch("torch.autograd:_engine_run_backward", "core.torch_patches.inheritance:run_backward",
              "A backward pass that starts in a region stays on its caller's thread.", PLAIN, needed=TORCH >= (2, 3)),
        Patch("torch.autograd:Variable._execution_engine", "core.torch_patches.inheritance:SharingEngine",
              "Before torch 2.3, autograd's threads take the region instead.", VALUE, needed=TORCH < (2, 3)),
    ]),
    Fix("hand_over", [BUILTIN], "With one GPU, the host loses time by handing each backward pass to another thread."),
    Fix("loaders", BOTH, "A dataset's own arithmetic is cast.", [
        Patch("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch _IterableDatasetFetcher.fetch",
              "core.torch_patches.inheritance:fetch", "Datasets and collate functions run without O1's casts."),
    ], needed=TORCH >= (1, 2)),
    Fix("distributed", BOTH,
        "Under DistributedDataParallel, accumulation is wrong, or the ranks' masters and scales drift apart.", [
        Patch("torch.nn.parallel:DistributedDataParallel.__init__", "core.torch_patches.ddp:construct",
              "Rank 0's masters are sent to all ranks, as its weights are."),
        Patch("torch.nn.parallel:DistributedDataParallel._pre_forward|DistributedDataParallel.forward",
              "core.torch_patches.ddp:forward",
              "A pass under `no_sync()` is noted. A forward hook would be pickled with the model."),
        Patch("torch.nn.parallel:DistributedDataParallel._sync_final_model", "core.torch_patches.ddp:end_join",
              "After `join()`, all ranks have the masters and the loss scale of the last one.", optional=True),
        Patch("torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel.forward",
              "core.torch_patches.ddp:sharded_forward", "An overflow in one rank's shard counts on all.", PLAIN,
              on_import=True),
        Patch("apex.parallel.distributed:DistributedDataParallel.__init__", "core.torch_patches.ddp:construct",
              "Real apex's class sends the masters too.", optional=True),
        Patch("apex.parallel.distributed:Reducer.__init__", "core.torch_patches.ddp:construct_reducer",
              "So does its `Reducer`.", optional=True),
        Patch("apex.parallel.distributed:DistributedDataParallel.enable_allreduce "
              "DistributedDataParallel.disable_allreduce", "core.torch_patches.ddp:switch_allreduce",
              "A pass that it does not reduce is noted.", optional=True),
    ], needed=torch.distributed.is_available()),
    Fix("modules", BOTH,
        "apex.optimizers, apex.normalization, apex.parallel or apex.fp16_utils is missing, or lacks its extension.", [
        Patch("apex:multi_tensor_apply fp16_utils normalization optimizers parallel",
              "installer.supply:provide_the_rest",
              "What is missing, or lacks its extension, is supplied. With no real apex, so is `amp_C`. Megatron-Core's "
              "`FusedLayerNorm`, which it picks wherever apex imports, is made to take an RMS norm.", CUSTOM),
    ], needed=TORCH >= OLDEST_FOR_BUILTIN),
    Fix("extensions", BOTH,
        "apex's compiled norms overflow or raise at O1 and in fp32(), and its optimizers and DDP fail in bf16.", [
        Patch("apex.normalization.fused_layer_norm:fused_layer_norm fused_layer_norm_affine fused_rms_norm "
              "fused_rms_norm_affine", "repair.extensions.norms:norm",
              "The compiled norms follow the rule of torch's layer norm.", PLAIN, optional=True, on_import=True),
        Patch("apex.normalization.fused_layer_norm:mixed_dtype_fused_layer_norm_affine "
              "mixed_dtype_fused_rms_norm_affine", "repair.extensions.norms:mixed_norm",
              "The mixed norms follow that rule too.", PLAIN, optional=True, on_import=True),
        Patch("apex.contrib.layer_norm.layer_norm:_fast_layer_norm", "repair.extensions.norms:norm",
              "contrib's norm follows that rule too.", PLAIN, optional=True, on_import=True),
        Patch("apex.optimizers:FusedAdam FusedLAMB FusedNovoGrad FusedSGD", "repair.extensions.fused_steps:lend_steps",
              "`step` and `load_state_dict` run the supplied code for bf16 weights.", CUSTOM),
        Patch("apex.fp16_utils.fp16_optimizer:FP16_Optimizer.load_state_dict",
              "repair.extensions.checkpoints:load_state_dict", "It takes the supplied class's checkpoints too.",
              optional=True),
        Patch("apex.parallel.distributed:split_half_float_double", "repair.extensions.parallel_layers:split",
              "NVIDIA's DDP reduces bf16 gradients.", optional=True),
        Patch("apex.parallel.distributed:DistributedDataParallel.forward", "repair.extensions.parallel_layers:forward",
              "It has buckets for bf16.", needed="repair.extensions.parallel_layers:is_nvidias", optional=True),
        Patch("apex.parallel.optimized_sync_batchnorm:SyncBatchNorm.forward",
              "repair.extensions.parallel_layers:compiled_batch_norm",
              "The supplied code runs in bf16 and in `fp32()`.", optional=True, on_import=True),
        Patch("apex.parallel.sync_batchnorm:SyncBatchNorm.forward", "repair.extensions.parallel_layers:batch_norm",
              "The supplied code runs in `fp32()`.", optional=True, on_import=True),
    ], needed=TORCH >= OLDEST_FOR_BUILTIN and "repair.imports:has_real_apex"),
    Fix("diagnostics", BOTH, "Steps are skipped without end, and nothing says where the overflow starts.", [
        Patch("", "diagnose.overflow.advice:listen", "ampshim listens to `initialize` and to each check.", CUSTOM),
        Patch("torch.nn:Module.__call__", "diagnose.overflow.watch:Watch.on_call",
              "Each module's input and output are read. torch's global hooks miss keyword input.", PLAIN, When.WATCH),
    ]),
    Fix("apex engine", [APEX], None, [
        Patch("apex.amp._amp_state:_amp_state", "repair.initializing:restore_on_undo",
              "`uninstall()` puts apex's own state back.", CUSTOM),
        Patch("apex.amp.frontend:initialize", "repair.initializing:check", "Its options are checked first."),
        Patch("apex.amp.frontend:_initialize", "repair.initializing:set_up",
              "It ends the level before, and sets up what the fixes `model` and `optimizer` need."),
        Patch("apex.amp.amp:init", "repair.initializing:init",
              "It starts O1, keeps what was registered, and puts guards on the ops of the added rules."),
        Patch("apex.amp.utils:set_func_save", "repair.initializing:set_func_save",
              "apex's wrappers of torch's ops pickle, and come off when the level ends."),
        Patch("apex.amp.handle:AmpHandle._is_active", "core.casts.regions:is_active_flag", "It is per thread.", VALUE),
        Patch("apex.amp.handle:AmpHandle._deactivate", "repair.handles:deactivate", "It ends the level."),
        Patch("apex.amp.handle:AmpHandle._clear_cache", "repair.handles:clear_cache", "It clears ampshim's casts too."),
    ]),
    Fix("models", ALL, None, [
        Patch("torch.nn:Module.__getstate__", "core.forward:getstate",
              "A model that is pickled at O1 does not refer to ampshim.", PLAIN, When.MODEL,
              needed=TORCH >= OLDEST_FOR_BUILTIN),
        Patch("torch.nn:Module._replicate_for_data_parallel|DataParallel.replicate", "core.forward:replicate",
              "A replica's `forward` runs the replica's weights.", PLAIN, When.MODEL),
        Patch("torch.nn:Module.__setstate__", "core.forward:setstate",
              "A shallow copy's `forward` runs the copy.", PLAIN, When.MODEL),
        Patch("torch.jit._recursive:create_script_module", "core.forward:script",
              "TorchScript compiles the model's own `forward`.", when=When.MODEL, optional=True),
        Patch("torch._functorch.config:donated_buffer", "core.compiling:keep_buffers",
              "With `compile=True`, it is off, so that `retain_graph=True` works.", CUSTOM,
              needed="core.compiling:is_asked_for"),
    ]),
    Fix("masters", ALL, None, [
        Patch("torch.optim:Optimizer.load_state_dict", "core.torch_patches.master_writes:load_optimizer_state",
              "An optimizer made after `initialize` gets masters first, so its state stays fp32.", when=When.MASTERS),
        Patch("torch.nn:Module._load_from_state_dict", "core.torch_patches.master_writes:load_from_state_dict",
              "A load reaches the master. torch's own hooks would be pickled with the model.", PLAIN, When.MASTERS),
        Patch("torch.optim:Optimizer.__setstate__", "core.torch_patches.master_writes:optimizer_setstate",
              "A copied or unpickled optimizer is under amp at once.", PLAIN, When.SCALING),
        Patch("torch.nn:Module.__getstate__", "core.torch_patches.master_writes:module_getstate",
              "A copy of a model has what was written to the masters.", PLAIN, When.MASTERS, optional=True),
        Patch("torch.nn:Module.zero_grad", "core.torch_patches.master_writes:zero_grad",
              "It zeroes the masters' gradients too.", PLAIN, When.MASTERS),
    ]),
    Fix("gradients", ALL, None, [
        Patch("torch.nn.utils:clip_grad_norm_ clip_grad_value_ clip_grads_with_norm_ get_total_norm",
              "core.torch_patches.clipping:patch_clips",
              "Given a model's weights, they act on the masters' unscaled gradients.", CUSTOM, When.SCALING),
        Patch("torch.autograd:backward", "core.torch_patches.gradients:backward",
              "A plain pass that adds to scaled gradients gets a warning.", PLAIN, When.SCALING),
        Patch("torch.autograd:_engine_run_backward", "core.casts.weight_cache:run_backward",
              "A weight's shared 16-bit copy is up to date in every backward pass.", PLAIN, When.O1,
              needed=TORCH >= (2, 3)),
        Patch("", "core.torch_patches.gradients:watch_optimizers",
              "torch's global step hook finds optimizers that amp was never given.", CUSTOM, When.SCALING,
              needed=TORCH >= (2, 0)),
    ]),
    Fix("probes", BOTH, None, [
        Patch("sys:meta_path", "installer.supply:answer_probes",
              "apex has a version, and importing a part that is absent says what to use.", CUSTOM),
    ]),
    Fix("tools", ALL, None, [
        Patch("os:environ", "installer.engines:export_settings",
              "`PYTHONPATH` and four `AMPSHIM_` variables pass the settings on to child processes.", CUSTOM),
        Patch("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", "diagnose.speed.recording:Recorder.on_batch",
              "The wait for data is timed. All else is measured through torch's public hooks.", when=When.EXPLAIN),
        Patch("torch.multiprocessing.spawn:start_processes", "diagnose.speed.following:Workers.on_start",
              "The workers of `mp.spawn` are watched.", PLAIN, When.SCRIPT),
        Patch("torch.multiprocessing:start_processes", "diagnose.speed.following:Workers.on_start",
              "The workers of `mp.start_processes` are watched too.", PLAIN, When.SCRIPT),
        Patch("torch.multiprocessing:ProcessContext.join", "diagnose.speed.following:Workers.on_join",
              "The script stops once a worker has been measured.", PLAIN, When.SCRIPT),
    ]),
)
# fmt: on

FIXES = tuple(fix for fix in TABLE if fix.symptom is not None)
