import concurrent.futures
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import bmm as early_bmm
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampshim

from ..support.kit import back, builtin_only, close, initialize, levels, needs_torch, ones

pytestmark = needs_torch(2, 3)


def big(*shape):
    return torch.full(shape, 300.0).half()


@levels()
@pytest.mark.parametrize(
    "product",
    [
        lambda: big(2, 2) @ big(2, 2),
        lambda: early_bmm(big(1, 2, 2), big(1, 2, 2)),
        lambda: big(2, 2).mm(big(2, 2).float()),
        lambda: big(2).dot(big(2)),
        lambda: torch.einsum("ik,kj", big(2, 2), big(2, 2)),
        lambda: F.linear(big(2, 2).float(), weight=big(2, 2)),
        lambda: F.conv1d(big(1, 2, 3), big(2, 2, 1)),
        lambda: F.conv_transpose2d(big(1, 2, 1, 1), big(2, 2, 1, 1)),
        lambda: torch.mm(big(2, 2), big(2, 2), out=torch.zeros(2, 2)),
    ],
)
@pytest.mark.many_cases
def test_products_compute_in_fp32(amp, level, product):
    initialize(amp, level)
    with ampshim.fp32():
        assert close(product(), 180_000)


@levels()
@pytest.mark.parametrize(
    "kind", [nn.GRU, nn.LSTM, nn.RNN, nn.LSTMCell, lambda *_: nn.TransformerEncoderLayer(4, 2, 8, 0.0)]
)
@pytest.mark.parametrize("dtype", [torch.half, torch.float])
@pytest.mark.many_cases
def test_layers_with_half_weights_give_fp32s_result(amp, level, kind, dtype):
    layer, data = kind(4, 4).half().float(), torch.randn(3, 4).half()
    want = layer(data.float())[0]
    initialize(amp, level, nn.ModuleList([layer]))
    with ampshim.fp32():
        got = layer(data.to(dtype))[0]
    assert got.dtype == torch.float and close(got, want, 1e-5)


@levels("O2", "O3")
def test_gradients_and_statistics_reach_the_model(amp, level):
    net, optimizer = initialize(amp, level, nn.Sequential(nn.BatchNorm1d(4, momentum=1.0), nn.Linear(4, 4)))
    with ampshim.fp32():
        loss = net(3 * ones()).sum()
    back(amp, loss, optimizer)
    assert close(list(amp.master_params(optimizer))[-1].grad, 2) and close(net[0].running_mean, 3)


def test_writes_through_views_are_kept(amp):
    initialize(amp, "O2")
    table = torch.zeros(2, 2).half()
    with ampshim.fp32():
        table[0].add_(1)
        table.view(-1)[2:] = 2.0
        table.addmm_(big(2, 2) / 300, torch.eye(2))
    assert table.tolist() == [[2, 2], [3, 3]]


def test_it_decorates_nests_ends_on_an_exception_and_keeps_to_its_thread(amp):
    @ampshim.fp32()
    def dtype(depth):
        with amp.disable_casts():
            return dtype(depth - 1) if depth else (big(2, 2) @ big(2, 2)).dtype

    initialize(amp, "O1")
    seen = [dtype(2)]
    with pytest.raises(KeyError), ampshim.fp32():
        thread = threading.Thread(target=lambda: seen.append((ones() @ ones().T).dtype))
        thread.start()
        thread.join()
        raise KeyError
    assert [*seen, (ones() @ ones().T).dtype] == [torch.float, torch.half, torch.half]


def test_it_needs_no_install_and_stops_native_autocast():
    with torch.autocast("cpu", torch.half), ampshim.fp32():
        assert close(big(2, 2) @ big(2, 2), 180_000)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("level", "region"), [("O1", "disable_casts"), ("O1", "fp32"), ("O2", "fp32")])
def test_a_checkpoint_recomputes_in_its_region(amp, level, region, reentrant):
    layers, optimizer = initialize(amp, level, nn.ModuleList([nn.Linear(4, 4, bias=False)]), loss_scale=2.0**-10)
    nn.init.ones_(layers[0].weight)
    data = torch.full((1, 4), 1e5, requires_grad=True)
    with ampshim.fp32() if region == "fp32" else amp.disable_casts():
        loss = checkpoint(lambda t: layers[0](t).pow(2), data, use_reentrant=reentrant).sum()
    back(amp, loss, optimizer)
    assert close(data.grad * 2**10, 32e5)


@pytest.mark.parametrize("region", ["disable_casts", "fp32"])
def test_data_parallels_threads_keep_the_callers_region(amp, region, monkeypatch):
    def in_threads(replicas, inputs, *_):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return [pool.submit(replica, *args).result() for replica, args in zip(replicas, inputs)]

    # torch's own needs GPUs.
    monkeypatch.setattr(sys.modules["torch.nn.parallel.data_parallel"], "parallel_apply", in_threads)
    net, _ = initialize(amp, "O1")
    parallel = nn.DataParallel(net)
    with ampshim.fp32() if region == "fp32" else amp.disable_casts():
        assert parallel.parallel_apply([net], [(ones(),)], None)[0].dtype == torch.float
    assert parallel.parallel_apply([net], [(ones(),)], None)[0].dtype == torch.half


@needs_torch(2, 5)
@builtin_only
@levels("O1", "O2")
def test_it_holds_under_torch_compile(amp, level):
    def scores(matrix):
        with ampshim.fp32():
            return matrix @ matrix

    initialize(amp, level)
    assert close(torch.compile(scores, backend="aot_eager")(big(2, 2)), 180_000)
