"""At O1, the uses of one weight in a pass share its 16-bit copy, and none of them gets a stale one."""

import collections
import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ..support.kit import back, builtin_only, close, constant, initialize, needs_cuda, needs_torch, ones

pytestmark = needs_torch(2, 3)


def test_a_reused_weight_is_never_stale(amp):
    net, optimizer = initialize(amp, "O1", nn.Linear(4, 4, bias=False))
    writes = [
        lambda value: net.weight.data.fill_(value),
        lambda value: setattr(net.weight, "data", torch.full((4, 4), float(value))),
        lambda value: net.load_state_dict({"weight": torch.full((4, 4), value)}),
    ]
    for value, write in enumerate(writes * 2):
        with torch.set_grad_enabled(value < 3):
            net(ones())
            write(value)
            assert close(net(ones()), 4 * value)
    back(amp, net(ones()).float().sum() + net(2 * ones()).float().sum(), optimizer)
    assert close(net.weight.grad, 6)


@pytest.mark.parametrize("layer", [nn.Linear, nn.GRUCell])
def test_a_graph_keeps_the_weights_that_it_ran_with(amp, layer):
    net, _ = initialize(amp, "O1", layer(4, 4))
    data = ones().requires_grad_()
    output = net(data).float().sum()
    (want,) = torch.autograd.grad(output, data, retain_graph=True)
    with torch.no_grad():
        next(net.parameters()).add_(1)
    net(data)
    assert close(torch.autograd.grad(output, data)[0], want)


class Uses(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.randn(6, 4)), function

    def forward(self, data):
        return self.function(data, self.weight)


class Affine(nn.Linear):
    def forward(self, data):
        return torch.addmm(self.bias, data, self.weight.t())


REUSED = {
    "linear": lambda: nn.Linear(4, 6),
    "conv": lambda: nn.Conv1d(2, 6, 3),
    "transposed conv": lambda: nn.ConvTranspose1d(2, 6, 3),
    "cell": lambda: nn.GRUCell(4, 5),
    "matmul": lambda: Uses(lambda data, weight: data @ weight.t()),
    "addmm": lambda: Uses(lambda data, weight: torch.addmm(data[0, :2], weight, data.t())),
    "addmm with a bias": lambda: Affine(4, 6),
    "slice": lambda: Uses(lambda data, weight: F.linear(data, weight[1:])),
    "einsum": lambda: Uses(lambda data, weight: torch.einsum("bi,oi->bo", data.half(), weight)),
    "rnn": lambda: nn.GRU(4, 5),
}


def copies_kept(net, runs, *, keeps_graphs=False):
    """The most storages of one size that the graph of so many runs keeps, for sizes that only a weight has."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()) or saved[-1], lambda t: t):
        outputs = collections.deque(maxlen=runs if keeps_graphs else 0)
        for _ in range(runs):
            outputs.append(net(ones().requires_grad_()))
    shapes = {tuple(sorted(weight.shape)) for weight in net.parameters() if weight.dim() > 1} | {(4, 5)}
    places = {}
    for tensor in saved:
        places.setdefault(tuple(sorted(size for size in tensor.shape if size > 1)), set()).add(tensor.data_ptr())
    return max(len(places.get(shape, ())) for shape in shapes)


@pytest.mark.parametrize("layer", REUSED)
@pytest.mark.parametrize("keeps_graphs", [False, True])
def test_a_layer_in_a_loop_keeps_one_copy_of_its_weight(amp, layer, keeps_graphs):
    net, optimizer = initialize(amp, "O1", REUSED[layer]())
    for _ in range(2):
        assert copies_kept(net, 5, keeps_graphs=keeps_graphs) == 1
        back(amp, sum(weight.sum() for weight in net.parameters()), optimizer)


def test_only_a_layer_that_ran_seldom_in_the_last_pass_keeps_a_few_copies(amp):
    net, optimizer = initialize(amp, "O1", nn.Linear(4, 6))
    for runs, most in ((1, 1), (5, 2), (5, 1), (3, 1), (3, 3)):
        assert copies_kept(net, runs) <= most
        back(amp, net.weight.sum(), optimizer)


@builtin_only
@pytest.mark.parametrize("layer", ["linear", "conv", "cell", "matmul"])
def test_the_gradients_of_many_uses_add_up_within_rounding(install, layer):
    net, _ = initialize(install(dtype="bfloat16"), "O1", REUSED[layer]())
    weight = next(net.parameters())
    (once,) = torch.autograd.grad(net(ones()).float().sum(), weight)
    (many,) = torch.autograd.grad(sum(net(ones()).float().sum() for _ in range(300)), weight)
    # A sum that stayed in bf16 would stall, and be off by more than a tenth.
    assert close(many / 300, once, 2**-7 * once.abs())


@builtin_only
def test_only_a_graph_keeps_a_weight_or_its_copy_alive(amp):
    from torch.multiprocessing.reductions import StorageWeakRef

    initialize(amp, "O1")
    cell, storages = nn.GRUCell(4, 4), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: storages.append(StorageWeakRef(t.untyped_storage())) or t.detach(), lambda t: t
    ):
        output = F.linear(cell(cell(ones())), cell.weight_hh)
    storages.append(StorageWeakRef(cell.weight_hh.untyped_storage()))
    del output, cell
    assert all(storage.expired() for storage in storages)


@builtin_only
def test_a_weight_that_is_replaced_or_computed_does_not_reach_an_earlier_graph(amp):
    net, _ = initialize(amp, "O1", nn.Linear(4, 4, bias=False))
    inputs, total = [ones().requires_grad_() for _ in range(4)], 0
    for value, data in enumerate(inputs):
        net.weight.data = torch.empty(0)
        net.weight.data = torch.full((4, 4), float(value))
        total = total + (net(data) + F.linear(data, net.weight * 2)).float().sum()
    assert [grad[0, 0].item() for grad in torch.autograd.grad(total, inputs)] == [0, 12, 24, 36]


def test_threads_and_recomputation_share_a_weight_soundly(amp):
    from concurrent.futures import ThreadPoolExecutor

    from torch.utils.checkpoint import checkpoint

    net, _ = initialize(amp, "O1", nn.Linear(4, 4, bias=False))
    nn.init.constant_(net.weight, 0.25)

    def loss(data):
        return checkpoint(lambda t: net(net(t)), net(data), use_reentrant=False).float().sum()

    # The threads take turns, since a tensor on the simulated device passes for the host's while a kernel reads it.
    with ThreadPoolExecutor(1) as pool:
        total = sum(loss(ones()) + pool.submit(loss, ones()).result() for _ in range(2))
    assert close(total, 32) and close(torch.autograd.grad(total, net.weight)[0], 24)


@builtin_only
@pytest.mark.parametrize("layer", ["linear", "conv", "cell"])
def test_a_layer_in_a_loop_shares_its_casts_and_their_backward(amp, layer):
    net, _ = initialize(amp, "O1", REUSED[layer]())
    data, count = ones().half(), len(list(net.parameters()))
    nodes, waiting = set(), [net(data).grad_fn for _ in range(20)]
    while waiting:
        node = waiting.pop()
        nodes.add(node)
        waiting += [each for each, _ in node.next_functions if each is not None]
    assert count <= sum("Copy" in node.name() for node in nodes) <= 4 * count


def scramble(chance, nets):
    """Change the same parameter of each net, in one of the ways that a script may between two calls."""
    place, how = chance.randrange(len(list(nets[0].parameters()))), chance.randrange(5)
    for net in nets:
        param = list(net.parameters())[place]
        if how == 0:
            param.data.neg_()
        elif how == 1:
            param.data = param.data.flip(0)
        elif how == 2:
            param.requires_grad_(not param.requires_grad)
        elif how == 3 and param.dim() == 2:
            param.data = param.data.t().contiguous().t()


@builtin_only
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layer", ["linear", "conv", "matmul"])
def test_a_layer_in_a_loop_follows_whatever_is_done_to_its_parameters(amp, layer, seed):
    chance, net = random.Random(seed), REUSED[layer]()
    twin = copy.deepcopy(net).double()
    initialize(amp, "O1", net)
    totals = [0, 0]
    for _ in range(50):
        data = torch.rand(2, 4, requires_grad=True)
        got, want = net(data), twin(data.double())
        assert got.dtype == torch.half and close(got.double(), want, 5e-3)
        totals = [total + output.sum() for total, output in zip(totals, (got, want))]
        if chance.random() < 0.25:
            scramble(chance, [net, twin])
    for each, total in zip((net, twin), totals):
        each.requires_grad_()
        total.backward(inputs=list(each.parameters()))
    for ours, theirs in zip(net.parameters(), twin.parameters()):
        assert close(ours.grad.double(), theirs.grad, 0.25)


@builtin_only
def test_a_loop_follows_a_block_of_another_dtype_and_a_write_that_raises_the_version(amp):
    net, _ = initialize(amp, "O1", constant(1.0))
    data = ones().requires_grad_()
    outputs = [net(data) for _ in range(6)]
    with torch.autocast(data.device.type, torch.bfloat16):
        assert net(data).dtype == torch.bfloat16
    outputs.append(net(data))
    with torch.no_grad():
        net.weight.fill_(2)
    assert close(net(data), 8) and close(torch.autograd.grad(outputs[-1].sum(), data)[0], net.out_features)


@builtin_only
@pytest.mark.parametrize("ending", ["the graph goes", "the pass ends"])
def test_a_loops_casts_are_freed(amp, ending):
    from torch.multiprocessing.reductions import StorageWeakRef

    net, optimizer = initialize(amp, "O1", nn.Linear(4, 4))
    storages = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: storages.append(StorageWeakRef(t.untyped_storage())) or t.detach(), lambda t: t
    ):
        loss = sum(net(ones().requires_grad_()).sum() for _ in range(40))
    if ending == "the pass ends":
        back(amp, loss, optimizer)
    else:
        del loss
    assert storages and all(storage.expired() for storage in storages)


@builtin_only
def test_a_weight_in_a_loop_may_meet_an_operand_that_is_no_tensor(amp):
    class Operator:
        def __rmatmul__(self, weight):
            return weight

    net, _ = initialize(amp, "O1", constant())
    assert all(net.weight @ Operator() is net.weight for _ in range(6))


class Vector(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, data):
        return data @ self.weight


@pytest.mark.parametrize("probes", [False, True])
@pytest.mark.parametrize("ending", ["backward", "grad"])
@pytest.mark.parametrize("runs", [5, 40])
@pytest.mark.parametrize("layer", [lambda: constant(1.0), Vector], ids=["matrix", "vector"])
def test_a_perturbation_that_is_put_back_reaches_no_backward_pass(amp, layer, runs, ending, probes):
    net, optimizer = initialize(amp, "O1", layer())
    data = ones().requires_grad_()
    back(amp, sum(net(ones()).float().sum() for _ in range(runs)), optimizer)
    clean = sum(net(data).float().mean() for _ in range(runs))
    want = runs / len(data)
    if probes:
        clean.backward(inputs=[net.weight], retain_graph=True)
    net.weight.data.fill_(3)
    kept = [net(ones()) for _ in range(runs)]
    net.weight.data.fill_(1)
    if ending == "backward":
        clean.backward()
    assert close(data.grad if ending == "backward" else torch.autograd.grad(clean, data)[0], want) and kept


@builtin_only
def test_a_perturbed_input_that_is_a_parameter_reaches_no_backward_pass_either(amp):
    net, _ = initialize(amp, "O1")
    query, loop = nn.Parameter(ones(4)), [net(ones()) for _ in range(5)]
    clean = sum(net(query).float().sum() for _ in range(8))
    query.data.fill_(3)
    kept = net(query)
    query.data.fill_(1)
    assert close(torch.autograd.grad(clean, net.weight)[0], 8) and kept.requires_grad
    assert close(torch.autograd.grad(kept.float().sum(), net.weight)[0], 1) and loop


@builtin_only
@needs_cuda
def test_nothing_is_shared_with_another_stream(amp):
    """A copy's memory goes back to the stream that made it, and a CUDA graph would go on using it."""
    net, _ = initialize(amp, "O1", nn.Linear(4, 6))
    saved, side = [], torch.cuda.Stream()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()) or saved[-1], lambda t: t):
        outputs = [net(ones().requires_grad_()) for _ in range(6)]
        before = {tensor.data_ptr() for tensor in saved}
        count = len(saved)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            outputs.append(net(ones().requires_grad_()))
        side.synchronize()
    assert saved[count:] and before.isdisjoint(tensor.data_ptr() for tensor in saved[count:])


@needs_torch(2, 9)
@builtin_only
@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_in_a_loop_shares_its_transpose(amp, bias):
    net, _ = initialize(amp, "O1", nn.Linear(4, 6, bias))
    outputs = [net(ones()) for _ in range(20)]
    assert len({output.grad_fn.next_functions[-1][0] for output in outputs}) <= 5


CALLS_OF_LINEAR = {
    "a matrix": lambda data, net: net(data),
    "a 16-bit matrix": lambda data, net: net(data.half()),
    "the other 16-bit type": lambda data, net: net(data.bfloat16()),
    "a transposed matrix": lambda data, net: net(data.t()),
    "a vector": lambda data, net: net(data[0]),
    "a batch": lambda data, net: net(data.view(2, 2, 4)),
    "no bias": lambda data, net: F.linear(data, net.weight),
    "None for a bias": lambda data, net: F.linear(data, net.weight, None),
    "a computed bias": lambda data, net: F.linear(data, net.weight, net.bias * 2),
    "another layer's bias": lambda data, net: F.linear(data, net.weight, net.other),
    "a bias by keyword": lambda data, net: F.linear(data, net.weight, bias=net.other),
    "a parameter for an input": lambda data, net: net(net.weight),
    "the weight for an input": lambda data, net: F.linear(net.weight, data, net.bias),
    "a vector for a weight": lambda data, net: sum(F.linear(data, net.other) for _ in range(6)),
    "another op": lambda data, net: data @ net.weight,
}


@builtin_only
@pytest.mark.parametrize("name", CALLS_OF_LINEAR)
def test_a_looping_weight_serves_any_call_as_a_fresh_cast_does(amp, name):
    net = nn.Linear(4, 4)
    net.other = nn.Parameter(torch.randn(4))
    initialize(amp, "O1", net)
    data = torch.randn(4, 4, requires_grad=True)

    def results():
        output = CALLS_OF_LINEAR[name](data, net)
        grads = torch.autograd.grad(output.float().square().sum(), [data, *net.parameters()], allow_unused=True)
        return [output, *grads]

    want = results()
    loop = [net(data) for _ in range(6)]
    assert results()[0].dtype == want[0].dtype == loop[0].dtype
    for ours, fresh in zip(results(), want):
        assert ours is fresh is None or close(ours, fresh, 2**-8 * fresh.abs().max())


@builtin_only
def test_a_scripts_own_wrapper_of_linear_sees_every_call_in_a_loop(amp, monkeypatch):
    linear = F.linear
    monkeypatch.setattr(F, "linear", functools.wraps(linear)(lambda data, weight, bias: linear(data, weight.sign())))
    net, _ = initialize(amp, "O1", constant(0.25))
    outputs = [net(ones()) for _ in range(6)]
    assert all(close(output, 4) for output in outputs)


@builtin_only
def test_a_call_in_inference_mode_costs_a_loop_no_gradient(amp):
    net, _ = initialize(amp, "O1", constant())
    loop = [net(ones()[None]) for _ in range(5)]
    with torch.inference_mode(), torch.enable_grad():
        net(ones())
    assert close(torch.autograd.grad(net(ones()).sum(), net.weight)[0], 2) and loop


@builtin_only
def test_a_layer_in_a_loop_reads_no_bias_of_one_that_it_is_tied_to(amp):
    first, second = nn.Linear(4, 4).cpu(), nn.Linear(4, 4).cpu()
    second.weight = first.weight
    initialize(amp, "O1", nn.ModuleList([first, second]))
    data = ones().cpu()
    want, loop = second(data), [first(data) for _ in range(5)]
    first.bias.untyped_storage().resize_(0)
    assert close(second(data), want, 0) and loop


@builtin_only
def test_a_linear_layer_in_a_loop_needs_no_rule_for_the_products(amp):
    for name in ("addmm", "mm"):
        amp.lists.torch_overrides.FP16_FUNCS.remove(name)
        amp.lists.tensor_overrides.FP16_FUNCS.remove(name)
    net, _ = initialize(amp, "O1", nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False)))
    assert {layer(ones()).dtype for layer in net for _ in range(8)} == {torch.half}


@builtin_only
@pytest.mark.parametrize("layer", ["linear", "conv", "cell"])
@pytest.mark.parametrize("emptied", ["tensor", "storage"])
def test_a_loop_goes_on_after_its_saved_weight_is_offloaded(amp, layer, emptied):
    # The simulated device cannot resize a storage.
    device = "cpu" if emptied == "storage" else None
    net, _ = initialize(amp, "O1", REUSED[layer]().to(device))
    data, saved = ones().to(device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t.detach().clone(), lambda t: t):
        outputs = [net(data) for _ in range(6)]
    sizes = [weight.numel() for weight in net.parameters() if weight.dim() > 1]
    for tensor in [each for each in saved if each.numel() in sizes]:
        if emptied == "tensor":
            tensor.data = tensor.new_empty(0)
        else:
            tensor.untyped_storage().resize_(0)
    assert close(net(data), outputs[0], 0)


@builtin_only
@pytest.mark.parametrize("calls_before", [0, 6])
def test_each_saved_transpose_of_a_loop_can_be_offloaded_and_emptied(amp, calls_before):
    net, _ = initialize(amp, "O1", nn.Linear(4, 4))
    data, boxes = ones().requires_grad_(), []
    earlier = [net(data) for _ in range(calls_before)]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: boxes.append([t]) or boxes[-1], lambda box: box[0]):
        total = sum(net(data).float().sum() for _ in range(8))
    for box in [each for each in boxes if each[0].shape == net.weight.shape]:
        saved, box[0] = box[0], box[0].detach().clone()
        saved.data = saved.new_empty(0)
    total = total + sum(each.float().sum() for each in earlier)
    assert close(torch.autograd.grad(total, data)[0], (8 + calls_before) * net.weight.sum(0), 1e-2)


def grad_by_compiling(data):
    torch._dynamo.reset()
    return torch.autograd.grad(torch.compile(lambda t: (t * t).sum(), backend="aot_eager")(data), data)[0]


def grad_by_tracing(data):
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda t: torch.autograd.grad((t * t).sum(), t)[0])(data)
    assert not any("copy" in str(node.target) for node in traced.graph.nodes)
    return traced(data)


OTHER_PASSES = {
    "compiled": grad_by_compiling,
    "traced": grad_by_tracing,
    "func.grad": lambda data: torch.func.grad(lambda t: (t * t).sum())(data),
    "jacrev": lambda data: torch.func.jacrev(lambda t: (t * t).sum())(data),
}


@pytest.mark.parametrize("kind", OTHER_PASSES)
def test_a_graph_with_a_shared_copy_disturbs_no_other_kind_of_pass(amp, kind):
    net, _ = initialize(amp, "O1", constant(1.0))
    data = ones().requires_grad_()
    loop = [net(data) for _ in range(6)]
    assert close(OTHER_PASSES[kind](data), 2) and loop


def test_a_perturbation_that_is_put_back_reaches_no_pass_under_vmap(amp):
    net, _ = initialize(amp, "O1", constant(1.0))
    data = ones().requires_grad_()
    clean = sum(net(data).float().sum() for _ in range(6))
    net.weight.data.fill_(3)
    kept = net(data)
    net.weight.data.fill_(1)
    grads = torch.vmap(lambda seed: torch.autograd.grad(clean, data, seed)[0])(torch.ones(2))
    assert close(grads, 6 * net.out_features) and kept.requires_grad


def convolution(value=1.0):
    """Autograd saves this layer's parameter itself, so in fp32 its backward follows an assignment to `.data`."""
    net = nn.Conv1d(2, 1, 1, bias=False)
    nn.init.constant_(net.weight, value)
    return net


def test_memory_that_a_weight_has_left_after_one_use_reaches_no_backward_pass(amp):
    net, optimizer = initialize(amp, "O1", convolution())
    back(amp, sum(net(ones()).float().sum() for _ in range(5)), optimizer)
    data = ones().requires_grad_()
    loss, left = net(data).float().sum(), net.weight.data
    net.weight.data = left.clone()
    left.zero_()
    assert close(torch.autograd.grad(loss, data)[0], 1)


def test_layers_that_take_turns_in_one_buffer_keep_their_own_weights(amp):
    nets, _ = initialize(amp, "O1", nn.ModuleList([convolution(), convolution(3)]))
    data, buffer, loss = ones().requires_grad_(), torch.empty(1, 2, 1), 0
    for net in nets:
        own = net.weight.data
        net.weight.data = buffer.copy_(own)
        loss = loss + net(data).float().sum()
        net.weight.data = own
    assert close(torch.autograd.grad(loss, data)[0], 4)


@pytest.mark.parametrize("runs", [1, 6])
def test_a_perturbation_that_is_put_back_before_an_assignment_reaches_no_backward_pass(amp, runs):
    net, _ = initialize(amp, "O1", convolution())
    data, own = ones().requires_grad_(), net.weight.data
    clean = sum(net(data).float().sum() for _ in range(runs))
    own.fill_(3)
    kept = net(data)
    own.fill_(1)
    net.weight.data = own.clone()
    assert close(torch.autograd.grad(clean, data)[0], runs) and close(kept, 6)


@pytest.mark.parametrize("loss_scale", [1.0, "dynamic"])
@pytest.mark.parametrize("layer", ["linear", "slice", "cell"])
def test_a_weight_that_ran_in_a_loop_can_be_swapped_after_the_pass(amp, layer, loss_scale):
    net, optimizer = initialize(amp, "O1", REUSED[layer](), loss_scale=loss_scale)
    back(amp, sum(net(ones().requires_grad_()).float().sum() for _ in range(6)), optimizer)
    for weight in net.parameters():
        torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros_like(weight)))
    assert not any(weight.any() for weight in net.parameters())


def test_a_scripts_own_wrapper_of_a_product_needs_no_name(amp, monkeypatch):
    monkeypatch.setattr(F, "linear", functools.partial(F.linear))
    net, _ = initialize(amp, "O1", constant(0.25))
    outputs = [net(ones()) for _ in range(6)]
    assert all(output.dtype == torch.half and close(output, 1) for output in outputs)
