"""stft, dot, einsum, disable_casts and RNNs: each failure on stock apex, and its cure, on every torch from 1.1 on."""

import json
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import ampshim
from ampshim.core.base.compat import TORCH
from ampshim.core.casts import rnn
from benchmarks.stand_in import flatten

from ..support import engines
from ..support.kit import apex_only, back, close, initialize, levels, needs_torch, ones
from ..support.process import run_code

COMPLEX = {"return_complex": True} if TORCH >= (1, 7) else {}
RNNS = pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])


@apex_only
def test_stock_apex_fails_where_ampshim_does_not(available):
    def results(engine):
        code = f"""
            import json
            from ampshim.diagnose.trials import run_trials
            from tests.support import engines
            engines.start({engine!r})
            print(json.dumps(run_trials(lambda: None)))
        """
        return json.loads(run_code(code).stdout.splitlines()[-1])

    stock, cured = results("stock"), results("apex")
    assert set(cured.values()) == {"ok"}, cured
    assert "'AmpState' object has no attribute 'handle'" in stock["disable_casts"]
    failing = {"stft", "einsum"}
    # NVIDIA added dot, and vdot came with torch 1.7. Until nn.RNN changed, apex did cast RNNs.
    failing |= {"dot"} if engines.TREE == "2019" or TORCH >= (1, 7) else set()
    failing |= {"GRU"} if TORCH >= (1, 13) else set()
    assert {name for name in failing if stock[name] == "ok"} == set()


@levels("O1", "O2", "O3")
def test_stft_runs_in_fp32(amp, level):
    wave = torch.randn(96).half()
    initialize(amp, level)
    window = torch.hann_window(24, dtype=torch.half)
    assert window.dtype == torch.half and close(window, torch.hann_window(24), 2e-3)
    want = torch.stft(wave.float(), 24, window=window.float(), **COMPLEX)
    assert torch.equal(torch.stft(wave, 24, window=window, **COMPLEX), want)
    assert torch.equal(torch.stft(wave.float(), 24, window=window, **COMPLEX), want)


@levels("O1", "O2", "O3")
def test_half_layers_accept_a_spectrum(amp, level):
    class Mel(nn.Module):
        def __init__(self):
            super().__init__()
            self.synth, self.conv = nn.Linear(4, 96), nn.Conv1d(13, 3, 1)
            self.register_buffer("bank", torch.rand(3, 13) / 13)

        def forward(self, code):
            spectrum = torch.stft(self.synth(code), 24, **COMPLEX).abs()
            spectrum = spectrum if COMPLEX else spectrum.sum(-1)
            return self.conv(spectrum).float() + torch.matmul(self.bank, spectrum).float()

    net = Mel()
    want = net(ones())
    net, optimizer = initialize(amp, level, net)
    got = net(ones())
    assert close(got, want, 3e-2)
    back(amp, got.mean(), optimizer)
    assert float(next(amp.master_params(optimizer)).grad.float().abs().max()) > 0


@levels("O1", "O2")
def test_dot_promotes(amp, level):
    initialize(amp, level)
    wide = torch.full((3,), 300.0)
    for name in filter(lambda name: hasattr(torch, name), ("dot", "vdot")):
        assert getattr(torch, name)(wide, wide.half()).item() == 270_000
        assert getattr(wide.half(), name)(wide).item() == 270_000


@needs_torch(1, 13)
@levels("O1", "O2")
def test_spectral_norm_trains(amp, level):
    old, new = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
    net, optimizer = initialize(amp, level, nn.Sequential(old(nn.Linear(4, 4)), new(nn.Linear(4, 4))))
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(net(ones()).float().pow(2).mean())
        back(amp, losses[-1], optimizer)
        optimizer.step()
    assert losses[-1] < losses[0] / 2


@levels()
def test_disable_casts_decorates_nests_and_survives_an_exception(amp, level):
    @amp.disable_casts()
    def product(matrix):
        return matrix @ matrix

    big = torch.full((2, 2), 300.0)
    assert close(product(big), 180_000)
    initialize(amp, level)
    with amp.disable_casts():
        assert close(product(big), 180_000)
        assert close(big @ big, 180_000)
    with pytest.raises(KeyError), amp.disable_casts():
        raise KeyError
    assert (big @ big).dtype == (torch.half if level == "O1" else torch.float)


@levels()
def test_disable_casts_points_to_fp32_once_where_it_does_nothing(amp, level):
    _, optimizer = initialize(amp, level)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.step()
        assert not caught
        for _ in range(3):
            with amp.disable_casts():
                pass
    assert ["ampshim.fp32()" in str(warning.message) for warning in caught] == [True] * (level in ("O2", "O3"))


@levels()
def test_fp32_region_does_not_overflow(amp, level):
    class Scores(nn.Linear):
        def forward(self, data):
            with ampshim.fp32():
                return super().forward(data)

    net = Scores(4, 4, bias=False)
    nn.init.constant_(net.weight, 300)
    net, _ = initialize(amp, level, net)
    assert close(net(300 * ones()), 360_000)


def test_einsum_equals_bmm(amp):
    initialize(amp, "O1")
    left, right = torch.randn(2, 3, 4).half(), torch.randn(2, 4, 5)
    want = torch.bmm(left, right)
    for got in (torch.einsum("bik,bkj->bij", (left, right)), torch.einsum("bik,bkj->bij", left, right)):
        assert got.dtype == torch.half and close(got, want)


def test_einsum_leaves_fp32_operands_and_outer_products_alone(amp):
    initialize(amp, "O1")
    weight = nn.Parameter(torch.full((1, 1), 5001.0))
    assert close(torch.einsum("ik,kj->ij", (weight, weight)), 5001.0**2, 2)
    if TORCH >= (2, 0):
        assert close(torch.einsum("i,j->ij", weight[0], torch.ones(2).half()), 5001)


def first(output):
    output = output if isinstance(output, torch.Tensor) else output[0]
    return output if isinstance(output, torch.Tensor) else output.data


@RNNS
@pytest.mark.parametrize("packed", [False, True])
@levels("O1", "O2")
def test_rnn_takes_either_dtype(amp, level, kind, packed):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = kind(4, 4, num_layers=2, bidirectional=True)

        def encode(self, frames):
            return first(self.rnn(pack_padded_sequence(frames, [5, 3]) if packed else frames))

    net, frames = Encoder(), torch.randn(5, 2, 4)
    want = net.encode(frames)
    want_grad = torch.autograd.grad(want.sum(), net.rnn.weight_hh_l0)[0]
    net, optimizer = initialize(amp, level, net)
    for given in (frames.half(), frames):
        optimizer.zero_grad()
        got = net.encode(given)
        assert got.dtype == torch.half and close(got, want, 1e-2)
        back(amp, got.float().sum(), optimizer)
        assert close(list(amp.master_params(optimizer))[1].grad, want_grad, 3e-2)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.RNNCell])
@levels("O1", "O2")
def test_cell_takes_either_dtype(amp, level, kind):
    cells, frame = nn.ModuleList([kind(4, 4)]), torch.randn(2, 4)
    want = first(cells[0](frame))
    initialize(amp, level, cells)
    for given in (frame.half(), frame):
        got = first(cells[0](given))
        assert got.dtype == torch.half and close(got, want, 1e-2)


@RNNS
@pytest.mark.parametrize("bias", [True, False])
def test_cast_weights_keep_cudnns_layout(kind, bias):
    layer = kind(4, 6, num_layers=2, bias=bias)
    flatten(layer)
    weights = list(layer.parameters())
    cast = rnn.cast_flat(weights, torch.half)
    assert [each.storage_offset() for each in cast] == [each.storage_offset() for each in weights]
    assert len({each.data_ptr() - 2 * each.storage_offset() for each in cast}) == 1
    whole = [each[0].detach().new_empty(0).set_(each[0].storage()) for each in (cast, weights)]
    assert close(whole[0], whole[1].half())
    sum(each.float().sum() for each in cast).backward()
    assert all(close(weight.grad, 1) for weight in weights)


@pytest.mark.skipif(TORCH != (1, 6), reason="the fault is torch 1.6's")
def test_torch_1_6_autocast_needs_no_apex():
    code = """
        import torch, ampshim
        from torch import nn
        layers = [kind(4, 4) for kind in (nn.GRU, nn.LSTM, nn.RNN)]
        frames = torch.randn(5, 2, 4).half()
        wanted = [layer(frames.float())[0] for layer in layers]
        torch.set_autocast_enabled(True)
        try:
            layers[0](frames)
        except RuntimeError:
            print("fails")
        print(ampshim.install().engine)
        for layer, want in zip(layers, wanted):
            assert torch.equal(layer(frames)[0], want)
            assert layer(nn.utils.rnn.pack_padded_sequence(frames, [5, 5]))[0].data.dtype == torch.float
        assert nn.GRUCell(4, 4)(frames[0]).dtype == torch.float
    """
    assert run_code(code).stdout.split() == ["fails", "None"]
