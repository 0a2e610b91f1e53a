"""Every private name of torch's that ampshim uses, so that a new torch fails here first."""

import ast
import importlib
import pkgutil
import re

import pytest
import torch

from ampshim.core.base.compat import TORCH
from ampshim.core.torch_patches import applying
from ampshim.core.torch_patches.rows import When
from ampshim.core.torch_patches.table import TABLE

from ..support.kit import jit, needs_torch
from ..support.process import ROOT, run_code

PATCHED = [patch for fix in TABLE for patch in fix.patches if patch.is_private]
# These are only called or read.
PRIVATE = """
    torch.Tensor._base torch.Tensor._values torch.Tensor._version torch._C.DispatchKey.ADInplaceOrView
    torch._C.DispatchKey.AutocastCPU torch._C.DispatchKey.AutocastCUDA torch._C.DispatchKey.AutogradFunctionality
    torch._C.DispatchKeySet torch._C.ScriptModule._has_method torch._C._ExcludeDispatchKeyGuard
    torch._C._are_functorch_transforms_active torch._C._current_graph_task_id
    torch._C._dispatch_get_registrations_for_dispatch_key torch._C._dispatch_has_kernel torch._C._get_tracing_state
    torch._C._is_tracing torch._C._nn torch._VF torch._amp_foreach_non_finite_check_and_unscale_
    torch._amp_update_scale_ torch._foreach_add torch._foreach_add_ torch._foreach_addcdiv_ torch._foreach_addcmul_
    torch._foreach_copy_ torch._foreach_div torch._foreach_div_ torch._foreach_mul_ torch._foreach_norm
    torch._foreach_sub_ torch._foreach_sqrt torch._foreach_sqrt_ torch._ops.OpOverload
    torch.autograd.Variable._execution_engine.queue_callback torch.cuda._device_count_nvml
    torch.jit._builtins._get_builtin_table torch.library.Library._destroy torch.nn.Module._register_state_dict_hook
    torch.nn.SyncBatchNorm._check_input_dim torch.nn.SyncBatchNorm._check_non_zero_input_channels
    torch.nn.modules._functions.SyncBatchNorm torch.nn.modules.batchnorm._BatchNorm torch.nn.modules.conv._ConvNd
    torch.utils._python_dispatch.TorchDispatchMode torch._C.DispatchKey.AutocastIPU torch._disable_dynamo
    torch._C._dispatch_tls_is_dispatch_key_excluded torch._C._dispatch_tls_is_dispatch_key_included
    torch._C._dispatch_tls_set_dispatch_key_excluded torch._C._dispatch_tls_set_dispatch_key_included
    torch._C._storage_Use_Count torch.optim.optimizer:_global_optimizer_post_hooks
    torch._fused_adam_ torch._fused_adamw_ torch._fused_sgd_ torch.optim.optimizer:_global_optimizer_pre_hooks
    torch._C._len_torch_dispatch_stack torch.UntypedStorage._cdata torch.UntypedStorage._new_with_weak_ptr
    torch._C._DisableFuncTorch torch._C._DisablePythonDispatcher torch._C._DisableTorchDispatch
    torch._C._VariableFunctions torch._C._linalg torch.autograd.forward_ad._current_level
    torch._C._autograd._get_creation_meta torch._C._autograd._set_creation_meta torch.Tensor._is_view
    torch.distributions.Distribution._validate_args torch.nn.Conv2d._conv_forward torch.nn._reduction
    torch.nn.TransformerEncoderLayer._ff_block torch.optim.lr_scheduler.CyclicLR._init_scale_fn
""".split()
# Only `compile=True` uses these.
FOR_COMPILING = """
    torch._dynamo.graph_break torch._dynamo.lookup_backend torch._dynamo.config._make_closure_patcher
    torch._functorch.config.patch torch._inductor.config.patch torch.nn.Module._compiled_call_impl
    torch._dynamo.backends.distributed.SubmodCompiler torch._dynamo.backends.distributed.propagate_dynamo_source
    torch._dynamo.backends.distributed.propagate_metadata torch._guards.TracingContext.get
""".split()
ON_INSTANCES = {
    "_buffers _flat_weights _modules _parameters _state_dict_hooks": lambda: torch.nn.GRU(1, 1),
    "_forward_hooks _forward_pre_hooks": lambda: torch.nn.ReLU(),
    "_enabled": lambda: torch.autocast("cpu"),
    "_optimizer_step_post_hooks _optimizer_step_pre_hooks": lambda: torch.optim.SGD([torch.ones(1)], 0.1),
    "_op _schema": lambda: torch.ops.aten.mm.default,
    "_is_replica": lambda: torch.nn.ReLU()._replicate_for_data_parallel(),
    "_raw_saved_result": lambda: torch.ones(1, requires_grad=True).exp().grad_fn,
    "_check_inf_per_device _get_scale_async _per_optimizer_states": lambda: torch.amp.GradScaler("cpu"),
    "_c": lambda: jit.script(torch.nn.ReLU()),
}
# Of other versions of torch. The code looks before it uses them.
HISTORIC = "_step_count _with_counter _is_better"
# This came with torch 2.9 at the latest. test_sharing.py covers it.
RECENT = "_top_saved_tensors_default_hooks"
# A build of torch without CUDA lacks these. test_sharing.py and test_hand_over.py cover them.
CUDA = "_cuda_getCurrentRawStream _cuda_hasPrimaryContext"
# Set for schedulers, which test_optimizers.py covers.
WRITTEN = "_opt_called"
# A scheduler marks its wrapper of the step with this, which test_skips_on_device.py covers.
MARKS = "_wrapped_by_lr_sched"
# These are set on objects of torch.distributed as it runs. test_distributed.py covers them.
DISTRIBUTED = "_authoritative_rank _fsdp_flattened"
APEX = "_DECORATOR_HANDLE _USER_CAST_REGISTRY _USER_PROMOTE_REGISTRY _all_wrappers _amp_stash _disable_allreduce"
PYTHON_AND_WRAPT = """
    _args_from_interpreter_flags _getframe _make _DummyThread _context _current_frames _get_running_loop
    _post_import_hooks _post_import_hooks_init _option_string_actions"""
LOOKUPS = ("getattr", "hasattr", "wrap", "set", "remember")


@needs_torch(2, 3)
@pytest.mark.parametrize("name", PRIVATE)
def test_the_name_exists(name):
    assert pkgutil.resolve_name(name) is not None


@needs_torch(1, 13)
def test_the_supplied_names_import_on_a_torch_too_old_to_run_them():
    """A pickled file may name one of them. Newer torch is made to lack a kernel that came with 2.1."""
    run_code("""
        import torch, unittest.mock
        names = [name for name in dir(torch._C._VariableFunctions) if name != "_foreach_copy_"]
        torch._C._VariableFunctions = unittest.mock.Mock(spec=names)
        import ampshim.builtin.amp.scaler, ampshim.builtin.fp16_utils
    """)


@needs_torch(2, 10)
def test_what_compiling_needs_exists():
    from ampshim.core import compiling, lowering

    names = [f"torch._dynamo.config.{name}" for name in compiling._DYNAMO]
    names += [f"torch._functorch.config.{name}" for name in lowering._AUTOGRAD]
    names += [f"torch._inductor.config.{name}" for name in lowering._INDUCTOR]
    for name in (*FOR_COMPILING, *names):
        pkgutil.resolve_name(name)


@needs_torch(2, 3)
@pytest.mark.parametrize(
    "patch",
    [patch for patch in PATCHED if patch.package != "apex" and patch.needed and patch.when is not When.IMPORT],
    ids=lambda patch: patch.target,
)
def test_the_target_of_a_patch_exists(patch):
    """An optional one too: it may be absent from old torch, but a new one that lacks it needs another patch."""
    if patch.needed == "core.compiling:is_asked_for" and TORCH < (2, 10):
        pytest.skip("compile=True needs torch 2.10")
    importlib.import_module(patch.module)
    assert list(applying.places(patch))


@needs_torch(2, 3)
@pytest.mark.parametrize("names", ON_INSTANCES)
def test_the_attributes_exist(names):
    instance = ON_INSTANCES[names]()
    assert [name for name in names.split() if not hasattr(instance, name)] == []


def test_the_lists_are_complete():
    used, own = set(), set()
    for node in (node for path in (ROOT / "ampshim").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (own if is_own else used).add(node.attr)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            own.add(node.name)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            used.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in LOOKUPS:
            used.update(ast.literal_eval(arg) for arg in node.args[1:2] if type(arg).__name__ in ("Constant", "Str"))
    names = [*PRIVATE, *FOR_COMPILING, *ON_INSTANCES, HISTORIC, WRITTEN, MARKS, DISTRIBUTED, APEX, PYTHON_AND_WRAPT]
    listed = " ".join([*names, RECENT, CUDA])
    listed = re.findall(r"\w+", listed)
    listed += re.findall(r"\w+", " ".join(patch.target for patch in PATCHED))
    assert {name for name in used - own - set(listed) if name.startswith("_") and not name.endswith("__")} == set()
