import math
import wave

import pytest

from ..support import engines
from ..support.kit import apex_only, builtin_only, levels, needs_torch
from ..support.process import run, run_code

pytestmark = needs_torch(1, 13)
SCRIPT = "examples/train_audio.py"


def losses(output):
    return map(float, output.split()[-3::2])


@levels()
def test_the_loss_falls(available, level):
    code = f"""
        import runpy, sys
        from tests.support import engines
        engines.start({available!r})
        sys.argv[1:] = ["--opt-level", {level!r}, "--steps", "60"]
        runpy.run_path({SCRIPT!r}, run_name="__main__")
    """
    if not engines.HAS_BUILTIN and engines.DEVICE == "cpu" and level != "O0":
        pytest.skip("this torch lacks too many half kernels on the CPU")
    before, after = losses(run_code(code).stdout)
    assert after < 0.7 * before


@apex_only
def test_stock_apex_fails_on_it(available):
    code = f"""
        import runpy, ampshim
        from tests.support import engines
        engines.start("stock")
        ampshim.install = lambda: None
        runpy.run_path({SCRIPT!r}, run_name="__main__")
    """
    result = run_code(code, check=False)
    assert result.returncode == 1 and "train_audio.py" in result.stderr and "in forward" in result.stderr


@builtin_only
@pytest.mark.parametrize(("width", "channels"), [(1, 1), (2, 2), (3, 1)])
def test_it_trains_on_a_wav_file(available, tmp_path, width, channels):
    path, peak = tmp_path / "tone.wav", 256**width // 4
    samples = [round(peak * math.sin(index / 3)) + 128 * (width == 1) for index in range(2000)]
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, 16000, 0, "NONE", ""))
        file.writeframes(b"".join(each.to_bytes(width, "little", signed=width > 1) * channels for each in samples))
    code = f"""
        import runpy, sys
        example = runpy.run_path({SCRIPT!r})
        print(int(example["read_wav"]({str(path)!r})[14]))
        sys.argv[1:] = [{str(path)!r}, "--steps", "60"]
        example["main"]()
    """
    output = run_code(code).stdout
    before, after = losses(output)
    assert int(output.split()[0]) == round(peak * math.sin(14 / 3)) and after < 0.7 * before


@builtin_only
def test_a_file_that_is_no_wav_gets_a_clear_error(available):
    result = run(SCRIPT, "LICENSE", check=False)
    assert result.returncode == 2 and "must be a PCM WAV file" in result.stderr
