"""A region holds for the code that ran inside it, wherever and whenever torch or asyncio goes on with that code."""

import asyncio
import contextlib
import gc
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampshim
from ampshim.core.base.compat import TORCH

from ..support import engines
from ..support.kit import apex_only, builtin_only, close, initialize, jit, levels, needs_torch, ones

pytestmark = pytest.mark.gpu_check
REGIONS = pytest.mark.parametrize("name", ["disable_casts", "fp32"])
HALF, FLOAT = torch.half, torch.float


def region(amp, name):
    return {"disable_casts": amp.disable_casts, "fp32": ampshim.fp32, "autocast": autocast_off}[name]()


def autocast_off():
    return torch.autocast(engines.DEVICE, enabled=False)


def big(dtype=FLOAT):
    """The square of this matrix is 180,000, which fp16 cannot hold."""
    return torch.full((2, 2), 300.0).to(dtype).requires_grad_()


def product_dtype(dtype=FLOAT):
    return ones().to(dtype).mm(ones().to(dtype).t()).dtype


def cube_gradient(matrix, grad):
    """This is the gradient of a matrix's cube, if the matrix and `grad` each hold one value throughout."""
    return 3 * grad.float().mm(matrix.mm(matrix)).float()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, matrix):
        context.save_for_backward(matrix)
        return matrix.mm(matrix).mm(matrix)

    @staticmethod
    def backward(context, grad):
        return cube_gradient(context.saved_tensors[0], grad)


def keep_input(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])


class CubeWithSetup(torch.autograd.Function):
    forward = staticmethod(lambda matrix: matrix.mm(matrix).mm(matrix))
    setup_context, backward = staticmethod(keep_input), staticmethod(Cube.backward)


class Outer(torch.autograd.Function):
    """Its backward runs another Function, and a pass of its own."""

    forward = staticmethod(Cube.forward)

    @staticmethod
    def backward(context, grad):
        matrix = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(Cube.apply(matrix), matrix, grad)


@pytest.fixture(params=["context", "setup_context", "nested", "custom_op"])
def cube(request):
    if request.param == "setup_context" and not hasattr(torch.autograd.Function, "setup_context"):
        pytest.skip("needs torch 2.0")
    if request.param != "custom_op":
        return {"context": Cube, "setup_context": CubeWithSetup, "nested": Outer}[request.param].apply
    if not hasattr(getattr(torch, "library", None), "custom_op"):
        pytest.skip("needs torch 2.4")
    schema = "(Tensor matrix) -> Tensor"
    op = torch.library.custom_op("ampshim_tests::cube", CubeWithSetup.forward, mutates_args=(), schema=schema)
    op.register_autograd(Cube.backward, setup_context=keep_input)
    return op


@REGIONS
def test_a_functions_backward_runs_in_the_region_of_its_forward(amp, name, cube):
    initialize(amp, "O1")
    inside, outside = big(), big()
    with region(amp, name):
        loss = cube(inside).sum()
    (loss + cube(outside).sum()).backward()
    assert close(inside.grad, 1_080_000) and not torch.isfinite(outside.grad).any()
    assert product_dtype() == HALF


@needs_torch(1, 6)
@levels("O0", "O1", "O2")
def test_fp32_widens_what_a_function_saved(amp, level):
    initialize(amp, level)
    matrix = big(HALF)
    with ampshim.fp32():
        loss = Cube.apply(matrix).sum() / 1000
    loss.backward()
    assert close(matrix.grad, 1080, 1)


@REGIONS
def test_a_second_derivative_keeps_the_region(amp, name):
    class Twice(torch.autograd.Function):
        forward = staticmethod(Cube.forward)
        backward = staticmethod(lambda context, grad: Cube.apply(context.saved_tensors[0]))

    initialize(amp, "O1")
    matrix = big()
    with region(amp, name):
        loss = Twice.apply(matrix).sum()
    torch.autograd.grad(loss, matrix, create_graph=True)[0].sum().backward()
    assert close(matrix.grad, 1_080_000)


def test_a_backward_that_relies_on_the_casts_still_runs(amp):
    """Stock apex casts this backward, so its mix of dtypes is no error there."""

    class Mixed(torch.autograd.Function):
        @staticmethod
        def forward(context, matrix):
            context.half = matrix.half()
            return matrix.mm(matrix)

        @staticmethod
        def backward(context, grad):
            seen.append(product_dtype(HALF))
            return 2 * grad.mm(context.half)

    initialize(amp, "O1")
    matrix, seen = big(), []
    with amp.disable_casts():
        loss = Mixed.apply(matrix).sum() * 1000
    loss.backward()
    assert close(matrix.grad, 1_200_000) and seen == [HALF]


@apex_only
def test_the_apex_engine_widens_a_backward_wherever_stock_does(amp):
    class Total(torch.autograd.Function):
        forward = staticmethod(Cube.forward)

        @staticmethod
        def backward(context, grad):
            seen.append(ones().half().sum().dtype)
            return grad

    initialize(amp, "O1")
    seen = []
    with amp.disable_casts():
        loss = Total.apply(big()).sum()
        loss.backward(retain_graph=True)
    loss.backward()
    assert seen == [HALF, FLOAT]


@REGIONS
def test_a_backward_that_raises_leaves_no_region_behind(amp, name):
    class Broken(torch.autograd.Function):
        forward = staticmethod(Cube.forward)
        backward = staticmethod(lambda context, grad: {}["absent"])

    initialize(amp, "O1")
    with region(amp, name):
        loss = Broken.apply(big()).sum()
    with pytest.raises((KeyError, RuntimeError), match="absent"):
        loss.backward()
    matrix = big()
    Cube.apply(matrix).sum().backward()
    assert product_dtype() == HALF and not torch.isfinite(matrix.grad).any()


def test_a_function_in_a_region_is_freed_without_the_collector(amp):
    initialize(amp, "O1")
    gc.disable()
    try:
        with amp.disable_casts():
            node = weakref.ref(Cube.apply(big()).grad_fn)
        assert node() is None
    finally:
        gc.enable()


@needs_torch(2, 5)
@builtin_only
@pytest.mark.parametrize("name", ["disable_casts", "fp32", "autocast"])
@pytest.mark.parametrize("where", ["around", "inside"])
@pytest.mark.parametrize("code", [lambda matrix: matrix @ matrix @ matrix, Cube.apply], ids=["ops", "function"])
def test_compiled_code_keeps_its_region_for_the_backward_pass(amp, name, where, code):
    enter = {"disable_casts": amp.disable_casts, "fp32": ampshim.fp32, "autocast": autocast_off}[name]

    def total(matrix):
        with enter() if where == "inside" else contextlib.nullcontext():
            return code(matrix).sum()

    initialize(amp, "O1")
    torch.compiler.reset()
    matrix = big()
    with enter() if where == "around" else contextlib.nullcontext():
        # Older torch cannot trace into a context manager that is made from a generator.
        loss = torch.compile(total, backend="aot_eager", fullgraph=where == "around" or TORCH >= (2, 13))(matrix)
    loss.backward()
    assert close(matrix.grad, 1_080_000) and product_dtype() == HALF


@needs_torch(2, 5)
@builtin_only
@pytest.mark.parametrize("name", ["disable_casts", "fp32", "autocast"])
def test_a_region_outlasts_a_graph_break(amp, name):
    def squares(matrix):
        with region(amp, name):
            first = matrix @ matrix
            torch._dynamo.graph_break()
            second = matrix @ matrix
        return first.dtype, second.dtype, (matrix @ matrix).dtype

    initialize(amp, "O1")
    torch.compiler.reset()
    compiled = torch.compile(squares, backend="aot_eager")
    assert [compiled(big()), compiled(big())] == [(FLOAT, FLOAT, HALF)] * 2 and product_dtype() == HALF


@needs_torch(2, 5)
@builtin_only
def test_a_backward_pass_that_compiled_code_starts_has_the_casts(amp):
    def step(loss):
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()

    model, optimizer = initialize(amp, "O1")
    seen, result = [], model(ones())
    result.register_hook(lambda grad: seen.append((grad.float() @ grad.float().t()).dtype))
    torch.compiler.reset()
    torch.compile(step, backend="aot_eager")(result.float().mean())
    assert seen == [HALF] and product_dtype() == HALF


def together(*coroutines):
    async def gather():
        return await asyncio.gather(*coroutines)

    return asyncio.run(gather())


async def watch(manager, pauses, dtype=FLOAT):
    """Returns the dtypes of a product inside the region after each pause, and that of one after the region."""
    seen = set()
    with manager:
        for _ in range(pauses):
            await asyncio.sleep(0)
            seen.add(product_dtype(dtype))
    await asyncio.sleep(0)
    return seen, product_dtype(dtype)


@pytest.mark.parametrize("name", ["disable_casts", "fp32", pytest.param("autocast", marks=needs_torch(2, 3))])
def test_each_task_has_its_own_region(amp, engine, name):
    initialize(amp, "O1")
    inside = HALF if (name, engine) == ("autocast", "apex") else FLOAT
    seen = together(watch(region(amp, name), 1), watch(region(amp, name), 3), watch(contextlib.nullcontext(), 4))
    assert seen == [({inside}, HALF), ({inside}, HALF), ({HALF}, HALF)] and product_dtype() == HALF


@levels("O1", "O2")
def test_fp32_widens_for_its_own_task_alone(amp, level):
    initialize(amp, level)
    seen = together(watch(ampshim.fp32(), 2, HALF), watch(amp._amp_state.handle._disable_casts(), 3, HALF))
    assert seen == [({FLOAT}, HALF), ({HALF}, HALF)]


@REGIONS
def test_a_task_has_the_region_in_which_it_was_made_while_that_lasts(amp, name):
    async def main():
        with region(amp, name):
            brief, lasting = (asyncio.ensure_future(watch(contextlib.nullcontext(), n)) for n in (1, 20))
            await brief
        return brief.result(), await lasting

    initialize(amp, "O1")
    assert asyncio.run(main()) == (({FLOAT}, FLOAT), ({FLOAT, HALF}, HALF))
    with region(amp, name):
        assert together(watch(region(amp, name), 1)) == [({FLOAT}, FLOAT)] and product_dtype() == FLOAT


@REGIONS
def test_a_cancelled_task_leaves_no_region_behind(amp, name):
    async def main():
        waiting = asyncio.ensure_future(watch(region(amp, name), 100))
        await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])
        return product_dtype()

    initialize(amp, "O1")
    assert asyncio.run(main()) == product_dtype() == HALF


def test_a_loop_that_cannot_be_followed_is_told_of(install):
    """uvloop runs its tasks without asyncio's own handles, as asyncio's loop does here."""
    amp = install(skip=["regions"])
    initialize(amp, "O1")
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        together(watch(amp.disable_casts(), 0))
        assert not told
        together(watch(amp.disable_casts(), 1), watch(amp.disable_casts(), 3))
    assert ["other tasks" in str(each.message) for each in told] == [True] and product_dtype() == HALF


def suspended(manager):
    def generate():
        with manager:
            while True:
                yield product_dtype(), product_dtype(HALF)

    generator = generate()
    next(generator)
    return generator


@REGIONS
@pytest.mark.parametrize("other", ["disable_casts", "fp32"])
def test_regions_may_end_in_any_order(amp, name, other):
    initialize(amp, "O1")
    first, second = suspended(region(amp, name)), suspended(region(amp, other))
    first.close()
    assert next(second) == (FLOAT, FLOAT if other == "fp32" else HALF)
    second.close()
    assert product_dtype() == product_dtype(HALF) == HALF


@REGIONS
def test_a_region_that_ends_in_another_thread_is_told_of_and_ends(amp, name):
    net, _ = initialize(amp, "O1")
    generator, seen = suspended(region(amp, name)), []
    other = threading.Thread(target=lambda: (generator.close(), seen.append(product_dtype())))
    with pytest.warns(UserWarning, match="another thread"):
        other.start()
        other.join(30)
    assert [*seen, net(ones()).dtype, product_dtype()] == [HALF] * 3


@needs_torch(1, 2)
def test_a_dataset_that_yields_inside_a_region_leaves_none_behind(amp):
    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            with amp.disable_casts():
                yield from range(3)

    initialize(amp, "O1")
    for _ in torch.utils.data.DataLoader(Data()):
        break
    gc.collect()
    assert product_dtype() == HALF


LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "conv": lambda: nn.Conv1d(3, 3, 2),
    "transposed": lambda: nn.ConvTranspose1d(3, 3, 2),
    "layer_norm": lambda: nn.LayerNorm(4),
    "group_norm": lambda: nn.GroupNorm(1, 3),
    "batch_norm": lambda: nn.BatchNorm1d(3),
    "prelu": nn.PReLU,
    "gru": lambda: nn.GRU(4, 4),
    "lstm": lambda: nn.LSTM(4, 4),
    "rnn": lambda: nn.RNN(4, 4),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0),
}


@needs_torch(2, 3)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_takes_half_input_with_autocast_off(amp, kind):
    layer, data = LAYERS[kind](), torch.randn(2, 3, 4).half().requires_grad_()
    want = layer(data.float())[0]
    initialize(amp, "O1", nn.ModuleList([layer]))
    with autocast_off():
        got = layer(data)[0]
        got.float().sum().backward()
    assert close(got, want, 0.02) and all(param.grad.dtype == FLOAT for param in layer.parameters())


@needs_torch(2, 3)
@pytest.mark.parametrize(
    ("op", "want"),
    [
        (lambda half: half @ ones(2, 2), 600),
        (lambda half: torch.einsum("ij,jk", half, ones(2, 2)), 600),
        (lambda half: half[0].dot(ones(2)), 600),
        (lambda half: half.pow(2), 90_000),
        (lambda half: (half * 100).sum(), 120_000),
        (lambda half: F.mse_loss(half, 0 * half), 90_000),
        (lambda half: torch.fft.rfft(half * 200)[:, 0].real, 120_000),
    ],
)
def test_what_o1_widens_is_widened_with_autocast_off(amp, op, want):
    initialize(amp, "O1")
    with autocast_off():
        assert close(op(big(HALF)), want)


@needs_torch(2, 3)
@builtin_only
def test_nothing_is_narrowed_with_autocast_off(amp):
    initialize(amp, "O1")
    with autocast_off():
        assert not torch.is_autocast_enabled() or engines.DEVICE == "cpu"
        assert close(big() @ big(), 180_000) and close(big(HALF) @ big(), 180_000) and product_dtype(HALF) == HALF
        with torch.autocast(engines.DEVICE, HALF):
            assert product_dtype() == HALF
        with amp.disable_casts():
            assert big(HALF).sum().dtype == HALF
        assert big(HALF).sum().dtype == product_dtype() == FLOAT
    assert product_dtype() == HALF
    with amp.disable_casts(), pytest.raises(RuntimeError):
        big(HALF) @ big()


@needs_torch(2, 3)
@builtin_only
def test_a_level_may_change_with_autocast_off(amp):
    initialize(amp, "O1")
    with autocast_off():
        initialize(amp, "O0")
        assert product_dtype() == FLOAT
    assert product_dtype() == FLOAT and not torch._C._is_any_autocast_enabled()


@needs_torch(2, 3)
@builtin_only
@pytest.mark.parametrize("how", ["reentrant", "non_reentrant", "function"])
def test_what_runs_again_in_the_backward_pass_has_autocast_off_again(amp, how):
    initialize(amp, "O1")
    matrix = big()
    with autocast_off():
        if how == "function":
            result = Cube.apply(matrix)
        else:
            result = checkpoint(lambda m: m.half() @ m @ m, matrix, use_reentrant=how == "reentrant")
    (result.sum() / 1000).backward()
    assert close(matrix.grad, 1080, 1)


@needs_torch(2, 3)
@builtin_only
@pytest.mark.parametrize("has_threads", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_that_starts_with_autocast_off_recomputes_with_o1s_fp32_rules(amp, reentrant, has_threads):
    initialize(amp, "O1")
    large, factor = torch.full((4,), 3e4).half(), torch.ones(()).requires_grad_()
    with autocast_off(), torch.autograd.set_multithreading_enabled(has_threads):
        checkpoint(lambda factor: large.sum().float() * factor, factor, use_reentrant=reentrant).backward()
    assert close(factor.grad, 12e4)


@needs_torch(2, 5)
@builtin_only
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("form", ["block", "decorator"])
def test_a_compiled_layer_takes_half_input_with_autocast_off(amp, backend, form):
    def in_block(hidden):
        with torch.autocast(engines.DEVICE, enabled=False):
            return net(hidden)

    net, _ = initialize(amp, "O1")
    head = in_block if form == "block" else autocast_off()(lambda hidden: net(hidden))
    torch.compiler.reset()
    got = torch.compile(lambda data: head(net(data)), backend=backend, fullgraph=True)(ones())
    got.sum().backward()
    assert got.dtype == FLOAT and close(got, head(net(ones()))) and product_dtype() == HALF


@needs_torch(2, 5)
@builtin_only
def test_torchscript_still_compiles_a_block_of_autocast(amp):
    def square(matrix):
        with torch.autocast("cpu", enabled=False):
            return matrix + matrix

    initialize(amp, "O1")
    assert close(jit.script(square)(big()), 600)


@builtin_only
@pytest.mark.parametrize(
    ("level", "own_code", "told"), [("O0", True, 1), (None, True, 1), ("O0", False, 0), ("O1", True, 0)]
)
def test_a_thread_that_keeps_an_ended_levels_casts_is_told_of(amp, level, own_code, told):
    initialize(amp, "O1")
    barrier = threading.Barrier(2, timeout=30)
    other = threading.Thread(target=(lambda: barrier.wait()) if own_code else barrier.wait)
    other.start()
    while not barrier.n_waiting:
        other.join(0.001)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        initialize(amp, level) if level else ampshim.uninstall()
    barrier.wait()
    other.join()
    assert sum("still running" in str(each.message) for each in caught) == told
