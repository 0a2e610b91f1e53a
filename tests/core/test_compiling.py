"""`install(compile=True)` and `ampshim run --compile`."""

import contextlib
import contextvars
import copy
import gc
import pickle
import shutil
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampshim

from ..support import coverage
from ..support.engines import DEVICE
from ..support.kit import (
    back,
    builtin_only,
    close,
    constant,
    initialize,
    jit,
    levels,
    needs_cuda,
    needs_torch,
    ones,
    step,
    told,
    train,
    unwarned,
)
from ..support.process import run, run_code

# Tracing even a tiny model takes most of a second.
pytestmark = [needs_torch(2, 10), pytest.mark.many_cases]


class Backend:
    """Stands in for inductor, which needs a C++ compiler and many seconds. It counts graphs, and runs of them."""

    def __init__(self):
        self.graphs = self.runs = 0
        self.fails_in = None

    def __call__(self, graph, inputs):
        from torch._dynamo.backends.common import aot_autograd

        self.graphs += 1
        return aot_autograd(fw_compiler=self.lower("forward"), bw_compiler=self.lower("backward"))(graph, inputs)

    def lower(self, part):
        def compiler(graph, inputs):
            if part == self.fails_in:
                raise OSError("no C++ compiler")

            def boxed(args):
                self.runs += part == "forward"
                return graph(*args)

            boxed._boxed_call = True
            return boxed

        return compiler


@pytest.fixture
def backend(monkeypatch):
    backend = Backend()
    torch.compiler.reset()
    monkeypatch.setattr("ampshim.core.lowering._BACKEND", backend)
    return backend


@pytest.fixture
def amp(install, backend):
    return install(compile=True)


class Scripted(nn.Module):
    """A layer, and then whatever the test does with its output. It counts its calls, in Python and in a buffer."""

    def __init__(self, then):
        super().__init__()
        self.layer, self.then, self.calls = constant(), then, []
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, data, *more):
        self.calls.append(None)
        self.count.add_(1)
        return self.then(self.layer(data), *more)

    def has_run(self, times):
        return len(self.calls) == int(self.count) == times


def require_traced_casts(engine):
    """apex's wrappers cast CUDA tensors alone, and torch.compile sees through the CPU's stand-in for those."""
    if engine == "apex" and DEVICE != "cuda":
        pytest.skip(coverage.NO_CUDA)


def heard(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(each.message) for each in caught if "uncompiled" in str(each.message)]


@unwarned
@levels()
def test_training_runs_one_graph_and_agrees_with_uncompiled_training(install, backend, engine, level):
    if level == "O1":
        require_traced_casts(engine)

    def trained(**options):
        torch.manual_seed(0)
        amp = install(**options)
        net, optimizer = initialize(amp, level, nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)))
        train(amp, net, optimizer, range(3))
        result = net.state_dict(), net(ones()), ampshim.status().compile
        ampshim.uninstall()
        return result

    (want, want_output, was_on), (got, output, is_on) = trained(), trained(compile=True)
    assert (backend.graphs, backend.runs, was_on, is_on) == (1, 4, False, True)
    assert list(got) == list(want) and all(close(got[name], want[name], 1e-2) for name in want)
    assert output.dtype == want_output.dtype


@unwarned
def test_many_models_do_not_use_up_one_anothers_recompilations(amp, backend):
    with torch._dynamo.config.patch(recompile_limit=1):
        for net in amp.initialize([nn.Linear(4, 1), nn.Linear(4, 2)], opt_level="O1", verbosity=0):
            net(ones())
    assert backend.runs == 2


@unwarned
def test_a_write_to_a_master_reaches_the_next_call(amp, backend):
    net, optimizer = initialize(amp, "O2", constant())
    step(amp, net, optimizer)
    with torch.no_grad():
        next(amp.master_params(optimizer)).fill_(2.0)
    assert close(net(ones()), 8) and backend.runs == 2


@levels("O1", "O2")
def test_a_pickle_is_what_it_is_without_the_option(install, backend, level, monkeypatch):
    def pickled(**options):
        # A pickle holds the numbers of hooks, and the addresses of tensors, of which this model has none.
        monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
        net = install(**options).initialize(nn.Sequential(nn.Tanh()), opt_level=level, verbosity=0)
        net(ones())
        result = pickle.dumps(net)
        ampshim.uninstall()
        return result

    assert pickled() == pickled(compile=True) and backend.runs == 1


@levels("O1", "O2")
def test_a_copy_runs_its_own_weights(amp, backend, level):
    net, _ = initialize(amp, level, constant())
    net(ones())
    with told("DataParallel.*uncompiled"):
        replica = net._replicate_for_data_parallel()
    for twin in (replica, copy.copy(net), copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        twin._parameters = {"weight": torch.zeros_like(net.weight), "bias": None}
        assert close(twin(ones()), 0) and close(net(ones()), 2)
    assert backend.runs == 5


def test_a_forward_that_the_model_has_of_its_own_is_compiled_and_copied(amp, backend):
    net = constant()
    net.forward = net.forward
    twin = copy.deepcopy(initialize(amp, "O1", net)[0])
    nn.init.zeros_(twin.weight)
    assert close(net(ones()), 2) and close(twin(ones()), 0) and backend.runs == 1
    assert twin.forward.__self__ is twin


def test_a_call_leaves_no_context_variable_behind(amp, backend):
    net, counts = initialize(amp, "O1")[0], []
    for _ in range(3):
        net(ones())
        counts.append(len(contextvars.copy_context()))
    assert counts[1] == counts[2] and backend.runs == 3


def test_a_deleted_model_is_freed(amp, backend):
    net = amp.initialize(constant(), opt_level="O2", verbosity=0)
    net(ones())
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None and backend.runs == 1


@levels("O1", "O2")
@pytest.mark.parametrize("fault", ["branch", "forward", "backward"])
def test_a_model_that_does_not_compile_runs_once_a_call_with_one_warning(amp, backend, level, fault):
    backend.fails_in = fault
    net = Scripted(lambda hidden: -hidden if fault == "branch" and hidden.sum() < 0 else hidden)
    net, optimizer = initialize(amp, level, net)
    (message,) = heard(lambda: [step(amp, net, optimizer) for _ in range(2)])
    assert "Scripted" in message and ("test_compiling.py" if fault == "branch" else "no C++ compiler") in message
    assert net.has_run(2) and close(net.layer.weight, 0.1, 1e-3) and backend.graphs <= 1


def test_a_model_that_recompiles_too_often_goes_on_uncompiled(amp):
    net, _ = initialize(amp, "O1", Scripted(lambda hidden, word: hidden * len(word)))
    with torch._dynamo.config.patch(recompile_limit=1):
        (message,) = heard(lambda: [net(ones(), word) for word in ("a", "bb", "ccc")])
    assert "recompile" in message and net.has_run(3)


def refuse(hidden, wrong):
    if wrong == "raise":
        raise KeyError("the script's own")
    return hidden.view(3, -1) if wrong == "shape" else hidden


@unwarned
@pytest.mark.parametrize(("wrong", "kind", "text"), [("raise", KeyError, "own"), ("shape", RuntimeError, "invalid")])
def test_a_scripts_error_is_its_own_and_later_calls_are_compiled(amp, backend, wrong, kind, text):
    net, _ = initialize(amp, "O2", Scripted(refuse))
    with pytest.raises(kind, match=text) as caught:
        net(ones(), wrong)
    assert caught.type is kind and caught.value.__context__ is None and net.has_run(1)
    assert close(net(ones(), None), 2) and backend.runs == 1


@unwarned
def test_an_error_in_the_running_graph_does_not_run_the_model_again(amp, backend):
    net, _ = initialize(amp, "O1", Scripted(lambda hidden, index: hidden.index_select(0, index)))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        net(ones(), torch.tensor([5]))
    assert backend.runs == 1 and net.calls == []


@unwarned
def test_with_dynamo_switched_off_the_model_runs_once(amp, backend):
    net, _ = initialize(amp, "O1", Scripted(torch.relu))
    with torch._dynamo.config.patch(disable=True):
        (message,) = heard(lambda: net(ones()))
    assert "switched off" in message and net.has_run(1) and backend.runs == 0


@unwarned
def test_tracing_and_dispatch_modes_leave_the_model_compiled(amp, backend):
    from torch.utils.flop_counter import FlopCounterMode

    net, _ = initialize(amp, "O2", constant().requires_grad_(False))
    with FlopCounterMode(display=False) as counter:
        net(ones())
    assert close(jit.trace(net, ones(), check_trace=False)(ones()), 2) and counter.get_total_flops()
    assert close(torch.compile(net, backend="eager", fullgraph=True)(ones()), 2) and backend.runs == 0
    assert close(net(ones()), 2) and backend.runs == 1


@unwarned
def test_a_model_that_the_script_has_compiled_is_left_to_it(amp, backend):
    net = torch.compile(Scripted(lambda hidden: -hidden if hidden.sum() < 0 else hidden), backend="eager")
    assert close(amp.initialize(net, opt_level="O1", verbosity=0)(ones()), 2) and backend.graphs == 0


def test_a_hook_that_is_added_later_runs(amp, backend):
    net, _ = initialize(amp, "O1", nn.Sequential(constant()))
    net(ones())
    net[0].register_forward_hook(lambda module, args, output: output * 2)
    assert close(net(ones()), 4) and backend.runs == 2


def test_a_rule_that_is_registered_later_holds(amp, backend, engine):
    require_traced_casts(engine)
    net, _ = initialize(amp, "O1", Scripted(lambda hidden: torch.tanh(hidden)))
    assert net(ones()).dtype == torch.half
    amp.register_float_function(torch, "tanh")
    assert net(ones()).dtype == torch.float and backend.runs


class Squares(nn.Module):
    def __init__(self, region=contextlib.nullcontext):
        super().__init__()
        self.region = region

    def forward(self, data):
        with self.region():
            return data @ data


@pytest.mark.parametrize(("level", "name"), [("O1", "disable_casts"), ("O1", "fp32"), ("O2", "fp32")])
def test_a_region_holds_inside_and_around_a_model(amp, backend, level, name):
    region, data = getattr(ampshim if name == "fp32" else amp, name), ones(2, 2) * 300
    plain, careful = amp.initialize([Squares(), Squares(region)], opt_level=level, verbosity=0)
    plain(data)
    with region():
        assert close(plain(data), 180_000)
    with told(r"uncompiled.*enters amp.disable_casts.*test_compiling.py"):
        assert close(careful(data), 180_000)
    assert plain(data).isinf().all() and backend.runs == 2


@builtin_only
def test_the_backward_pass_is_not_cast(amp, backend):
    net = amp.initialize(Squares(lambda: torch.autocast(DEVICE, enabled=False)), verbosity=0)
    data = (ones(2, 2) * 300).requires_grad_()
    assert close(torch.autograd.grad(net(data * 1).sum() * 1000, data)[0], 1_200_000) and backend.runs == 1


@needs_cuda
def test_a_copy_to_the_host_is_fp32_at_o1(amp):
    net, _ = initialize(amp, "O1", Scripted(lambda hidden: hidden.cpu()))
    with told(r"uncompiled.*\.cpu\(\)"):
        assert net(ones()).dtype == torch.float


def test_a_model_follows_a_later_level(amp, backend):
    net = amp.initialize(Squares(), verbosity=0)
    assert net(ones(2, 2)).dtype == torch.half
    initialize(amp, "O0")
    assert net(ones(2, 2)).dtype == torch.float and backend.runs == 2


def test_a_graph_can_be_kept_for_a_second_pass(amp, backend):
    net, optimizer = initialize(amp, "O1", nn.Sequential(constant(), nn.ReLU(), constant()))
    step(amp, net, optimizer, 0.0)
    loss = net(ones()).float().sum()
    first, second = (torch.autograd.grad(loss, net[0].weight, retain_graph=keep)[0] for keep in (True, False))
    assert close(first, 4) and close(second, 4) and backend.runs == 2


@unwarned
@levels("O1", "O2")
def test_a_gradient_penalty_is_right_or_refused(amp, backend, level):
    net, optimizer = initialize(amp, level, constant())

    def penalize(data):
        output = net(data).float().sum()
        (slope,) = torch.autograd.grad(output, data, create_graph=True)
        back(amp, 0 * output + slope.pow(2).sum(), optimizer)

    penalize(ones().requires_grad_())
    assert close(next(amp.master_params(optimizer)).grad, 8)
    with pytest.raises(RuntimeError, match=r"create_graph=True.*--compile"):
        penalize(ones().requires_grad_() * 1)


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.a, self.b = wiring, constant(), constant()

    def forward(self, data):
        return self.wiring(self, data)


def written(net, data):
    hidden = net.a(data)
    both = hidden.clone()
    both[0] = net.b(data)[0]
    return hidden, both


def kept(net, data):
    net.hidden = net.a(data)
    return net.b(net.hidden)


def halves(net, data):
    left, right = net.a(data).chunk(2)
    return net.b(left * right), left


@unwarned
@levels("O1", "O2")
@pytest.mark.parametrize("wiring", [lambda net, data: (net.a(data), net.b(data)), written], ids=["heads", "written"])
def test_a_weight_that_only_an_unused_output_needs_gets_no_gradient(amp, backend, level, wiring):
    """A zero would let weight decay and momentum move it."""
    net, optimizer = initialize(amp, level, Wired(wiring))
    back(amp, net(ones())[0].float().sum(), optimizer)
    used, unused = amp.master_params(optimizer)
    assert close(used.grad, 2) and unused.grad is None and backend.runs


@unwarned
def test_an_unused_output_that_has_no_finite_slope_does_no_harm(amp, backend):
    net, optimizer = initialize(amp, "O1", Wired(lambda net, data: (net.a(data), (net.a(data) * 100).exp())))
    back(amp, net(ones())[0].float().sum(), optimizer)
    assert close(net.a.weight.grad, 2) and backend.runs


@unwarned
@pytest.mark.parametrize("wiring", [kept, halves])
def test_an_output_that_leads_to_another_gets_the_gradient_of_that(amp, backend, wiring):
    net, _ = initialize(amp, "O1", Wired(wiring))
    result = net(ones())
    last, hidden, want = (result, net.hidden, 3) if wiring is kept else (*result, 5)
    assert close(torch.autograd.grad(last.sum() + hidden.sum(), hidden)[0], want) and backend.runs


@unwarned
@builtin_only
@pytest.mark.parametrize(("ranks", "parts"), [(1, 1), (2, 2)])
def test_several_ranks_get_their_gradients_bucket_by_bucket(amp, backend, monkeypatch, ranks, parts):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setattr("ampshim.core.lowering._BUCKET", 64)
    net = amp.initialize(nn.Sequential(constant(), constant()), verbosity=0)
    assert close(net(ones()), 4) and backend.runs == parts


@builtin_only
def test_a_pass_that_brings_no_gradient_leaves_none(amp, backend):
    """That is how DDP's `find_unused_parameters` passes an unused output on."""

    class Drops(torch.autograd.Function):
        forward = staticmethod(lambda context, value: value.clone())
        backward = staticmethod(lambda context, gradient: None)

    net, _ = initialize(amp, "O1", constant())
    Drops.apply(net(ones())).sum().backward()
    assert net.weight.grad is None and backend.runs == 1


@builtin_only
@pytest.mark.filterwarnings("ignore:.*uncompiled")
def test_a_hook_sees_the_uses_of_its_tensor_that_came_before_it(amp):
    def hooked(net, data):
        hidden = net.a(data)
        result = net.b(hidden)
        hidden.register_hook(lambda gradient: -gradient)
        return result, hidden

    net, _ = initialize(amp, "O1", Wired(hooked))
    net(ones())[0].sum().backward()
    assert close(net.a.weight.grad, -4)


def test_with_amp_switched_off_a_model_is_compiled_and_anything_else_passes(amp, backend):
    net, other = amp.initialize([constant(), None], enabled=False)
    assert close(net(ones()), 2) and other is None and backend.runs == 1


def test_numpy_draws_from_its_own_generator(amp):
    numpy = pytest.importorskip("numpy")
    net, _ = initialize(amp, "O0", Wired(lambda net, data: torch.from_numpy(numpy.random.rand(4))))
    numpy.random.seed(0)
    with told("uncompiled"):
        assert net(ones()).tolist() == pytest.approx(numpy.random.RandomState(0).rand(4).tolist())


def test_a_second_derivative_is_refused_wherever_the_output_went(amp):
    net, _ = initialize(amp, "O1", Wired(lambda net, data: setattr(net, "hidden", net.a(data))))
    data = ones().requires_grad_() * 1
    net(data)
    with pytest.raises(RuntimeError, match=r"create_graph=True.*--compile"):
        torch.autograd.grad(net.hidden.sum(), data, create_graph=True)


@unwarned
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_recomputed_in_the_way_in_which_it_first_ran(amp, backend, reentrant):
    net, optimizer = initialize(amp, "O2", constant())
    back(amp, checkpoint(net, ones().requires_grad_() * 1, use_reentrant=reentrant).sum(), optimizer)
    assert close(next(amp.master_params(optimizer)).grad, 2) and backend.runs == (0 if reentrant else 2)


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="inductor needs g++")
def test_inductor_draws_the_random_numbers_of_uncompiled_code():
    code = """
        import torch, ampshim
        ampshim.install(engine="builtin", compile=True)
        from apex import amp

        class Drops(torch.nn.Dropout):
            def forward(self, data):
                return super().forward(data), torch.compiler.is_compiling()

        results = []
        for net in (Drops(), amp.initialize(Drops(), opt_level="O0", verbosity=0)):
            torch.manual_seed(0)
            results.append(net(torch.ones(64)))
        print(torch.equal(results[0][0], results[1][0]), results[1][1])
    """
    assert run_code(code).stdout.split() == ["True", "True"]


def test_the_watch_sees_inside_a_compiled_model(amp, backend):
    from ampshim.diagnose.overflow.watch import Watch

    net, _ = initialize(amp, "O1", nn.Sequential(constant()))
    net(ones())
    watch = Watch([net], None)
    watch.start()
    net(ones())
    watch.stop()
    net(ones())
    assert [call.name for call in watch.calls] == ["0", ""] and (backend.graphs, backend.runs) == (1, 2)


@builtin_only
def test_uninstall_ends_it(amp, backend):
    net, _ = initialize(amp, "O1")
    net(ones())
    ampshim.uninstall()
    assert net(ones()).dtype == torch.float and backend.runs == 1


@builtin_only
def test_bad_settings_name_the_cure(install, monkeypatch):
    with pytest.raises(ValueError, match=r"Unknown compile 'max-autotune'. Use True or False"):
        install(compile="max-autotune")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"AMPSHIM_COMPILE 'maybe'. Use 1 or 0"):
        patch.setenv("AMPSHIM_COMPILE", "maybe")
        install()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="Upgrade torch, or leave out"):
        patch.setattr("ampshim.core.compiling.TORCH", (1, 13))
        install(compile=True)
    assert not ampshim.status().installed
    install(compile=True), install()
    with pytest.raises(RuntimeError, match=r"compile=True.*uninstall"):
        install(compile=False)


@pytest.mark.parametrize("how", ["run", "install"])
def test_it_reaches_child_processes(tmp_path, how):
    (tmp_path / "script.py").write_text(f"""
import torch
if __name__ == "__main__" and {how == "install"}:
    import ampshim
    ampshim.install(compile=True)
from apex import amp

class Asks(torch.nn.Module):
    def forward(self):
        return torch.compiler.is_compiling()

def main(rank):
    print(amp.initialize(Asks(), verbosity=0)())

if __name__ == "__main__":
    torch.multiprocessing.spawn(main)
""")
    launcher = ("-m", "ampshim", "run", "--compile") if how == "run" else ()
    assert run(*launcher, tmp_path / "script.py").stdout.split() == ["True"]
