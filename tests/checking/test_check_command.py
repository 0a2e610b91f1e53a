"""The command: its report, its JSON, its exit status, and the command that it ends with."""

import json
import os
import re
import subprocess
import sys

import pytest

from ampshim import cli
from ampshim.checking import stack
from ampshim.checking.shapes.conditions import CONDITIONS
from ampshim.legacy import table
from ampshim.legacy.signs import Call, Name

from ..support import process
from .repos import TABLE, write

REAL_TABLE = table.ENTRIES
TRAIN = """
    import numpy as np
    import torch
    from apex import amp
    if __name__ == "__main__":
        amp.initialize(torch.load("model.pt"), np.float)
    """
DEFAULT = "torch.set_default_tensor_type({})"
CONV = (
    "class Conv(torch.nn.modules.conv._ConvNd):\n"
    "    def __init__(self): super().__init__(1, 1, k, s, p, d, False, o, g, b{})"
)
SCRIPT = "import torch\nif __name__ == '__main__':\n    loss.backward()\n"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Writes a repo, and checks it from inside for today's libraries. Returns the status and the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "ENTRIES", TABLE)
    monkeypatch.setattr(sys, "argv", ["ampshim"])
    monkeypatch.setattr(stack, "installed", lambda: {"python": "3.13.0", "torch": "2.13.0", "numpy": None})

    def check(files, *words):
        write(tmp_path, files)
        return cli.main(["check", *(words or ["."])]), capsys.readouterr().out

    return check


def documented(language):
    return re.search(rf"```{language}\n(.*?)```", (process.ROOT / "docs/check.md").read_text(), re.S)[1]


def test_the_report_is_grouped_by_cure_and_ends_with_the_command(check):
    status, output = check({"train.py": TRAIN, "nms.cu": "#include <THC/THC.h>", "broken.py": "("})
    outline = [line.partition(": ")[0].strip() for line in output.splitlines() if re.match(r"    |.*\(\d\)$", line)]
    assert status == 1 and outline == [
        *("ampshim cures it (2)", "train.py:3", "train.py:5"),
        *("--legacy cures it (1)", "train.py:5"),
        *("--trust-checkpoints cures it (1)", "train.py:5"),
        *("It needs an edit (1)", "nms.cu:1"),
        *("Could not be checked (1)", "broken.py:1"),
    ]
    assert output.startswith("Checked 2 files for Python 3.13.0, torch 2.13.0 and today's NumPy.\n")
    assert "run any code" in output and output.endswith("\n  ampshim run --legacy --trust-checkpoints train.py\n")


def test_what_is_guarded_asks_for_no_flag_and_no_edit(check):
    status, output = check({"train.py": "try:\n    import cPickle, imp\nexcept ImportError:\n    pass"})
    assert status == 0 and "No blocker" in output and output.endswith("\n  ampshim run train.py\n")


def test_the_json_has_the_documented_keys(check):
    status, output = check({"train.py": TRAIN, "broken.py": "(", "env/pyvenv.cfg": ""}, "--json", ".")
    result, example = json.loads(output), json.loads(documented("json"))
    assert status == 0 and list(result) == list(example) and result["format"] == example["format"]
    for key in ("findings", "unread", "skipped"):
        assert list(result[key][0]) == list(example[key][0])
    assert list(result["problems"]["floats"]) == list(next(iter(example["problems"].values())))
    assert [(each["file"], each["line"], each["problem"], each["cure"]) for each in result["findings"]] == [
        ("train.py", 3, "apex.amp", "ampshim"),
        ("train.py", 5, "apex.amp", "ampshim"),
        ("train.py", 5, "floats", "legacy"),
        ("train.py", 5, "load", "trust-checkpoints"),
    ]
    assert (result["needs_edit"], result["flags"]) == (False, ["--legacy", "--trust-checkpoints"])


def test_what_the_installed_libraries_take_is_no_blocker(check, monkeypatch):
    monkeypatch.setattr(stack, "installed", lambda: {"python": "3.7.9", "torch": "1.6.0+cu101", "numpy": "1.19.5"})
    status, output = check({"train.py": TRAIN, "nms.cu": "#include <THC/THC.h>"})
    assert status == 0 and output.endswith("\n  ampshim run train.py\n")


def test_versions_come_from_the_first_metadata_on_the_path(tmp_path, monkeypatch):
    versions = {"a/torchvision-0.7.0": "0.7.0", "a/torch-1.6.0+cpu": "1.6.0+cpu", "b/torch-2.0.0": "2.0.0"}
    write(
        tmp_path,
        {
            f"{name}.dist-info/METADATA": f"Metadata-Version: 2.1\nVersion: {version}\n"
            for name, version in versions.items()
        },
    )
    monkeypatch.setattr(sys, "path", [str(tmp_path / name) for name in ("nothing", "a", "b")])
    found = stack.installed()
    assert (found["torch"], found["numpy"]) == ("1.6.0+cpu", None)


def test_each_name_in_the_real_table_is_found(check, monkeypatch):
    monkeypatch.setattr(table, "ENTRIES", REAL_TABLE)
    monkeypatch.setattr(stack, "installed", lambda: dict.fromkeys(["python", "torch", "numpy"]))
    names = {sign.dotted for entry in REAL_TABLE for sign in entry.all_signs if isinstance(sign, Name)}
    names -= {"numpy.bool", "numpy.long"}
    files = {
        f"uses {name}.py": name.partition(".")[2]
        if name.startswith("builtins.")
        else f"import {name.partition('.')[0]}\n{name}"
        for name in names
    }
    # Some file systems take np.NaN and np.NAN for one name.
    files = {f"{number} {name}": code for number, (name, code) in enumerate(files.items())}
    assert {each["file"] for each in json.loads(check(files, ".", "--json")[1])["findings"]} == set(files)


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({"eval.py": SCRIPT, "trainer.py": SCRIPT, "tools/train_net.py": SCRIPT}, "ampshim run tools/train_net.py"),
        ({"run_a.py": SCRIPT, "run_b.py": SCRIPT + "import apex\napex.amp.initialize"}, "ampshim run run_b.py"),
        ({"my model/train.py": SCRIPT, "my model/README": ""}, "cd 'my model' && ampshim run train.py"),
        (
            {
                "main.py": "import torch\nif __name__ == '__main__': go()",
                "ssd/train.py": "import torch\ndef go(): x.backward()",
            },
            "ampshim run main.py",
        ),
        ({"demo.ipynb": '{"cells": []}'}, "ampshim run jupyter notebook demo.ipynb"),
        ({"layers.py": "import torch", "setup.py": SCRIPT}, "ampshim run YOUR_SCRIPT.py"),
        (
            {"main.py": SCRIPT + "parser.add_argument('--local_rank', required=True)"},
            "ampshim run --legacy -m torch.distributed.launch --nproc_per_node=1 main.py",
        ),
    ],
)
def test_the_command_starts_the_likeliest_script(files, command, check):
    assert check(files)[1].splitlines()[-1].strip() == command


@pytest.mark.parametrize(
    ("readme", "words"),
    [
        (
            "```\n$ CUDA_VISIBLE_DEVICES=0 python3 train.py --lr 1 \\\n  --name 'a b'  # go\n```",
            "train.py --lr 1 --name 'a b'",
        ),
        ("1. `torchrun --nproc_per_node 2 ./train.py`", "torchrun --nproc_per_node=1 ./train.py"),
        ("python train.py -n a\npython train.py --no-amp\npython train.py -n b --fp16", "train.py -n b --fp16"),
        (
            "python train.py --opt_level O0\npython train.py --opt_level O3\npython train.py --opt_level O1",
            "train.py --opt_level O1",
        ),
        ("python train.py --amp-opt-level O0\npython train.py --fp16 False\npython train.py -b 8", "train.py -b 8"),
        ("python train.py --name='a b' [--lr <rate>]", "train.py '--name=a b'"),
        (
            "torchrun --nnodes 2 train.py -b 1\ntorchrun --nproc_per_node <n> train.py -b 2",
            "torchrun --nproc_per_node=1 train.py -b 2",
        ),
        ("`bash data.sh`, `bash go.sh eval` or `bash go.sh train`", "bash go.sh train"),
        ("./go.sh\npython train.py -b 8", "train.py -b 8"),
        ("bash fp16_on_8.sh\nbash go.sh", "bash go.sh"),
        ("python -u train.py", "python -u train.py"),
        ("python train.py --eval\npython train.py --data /path/to/data\npython train.py -b 8", "train.py -b 8"),
        ("python train.py --data <folder>\npython train.py $DATA\npython train.py; echo done", "train.py"),
        (
            "python -m torch.distributed.launch train.py <config>",
            "-m torch.distributed.launch --nproc_per_node=1 train.py",
        ),
        ("torchrun train.py <config>", "torchrun --nproc_per_node=1 train.py"),
    ],
)
def test_the_command_is_the_readmes_if_that_has_nothing_to_fill_in(readme, words, check):
    files = {"train.py": SCRIPT, "README.md": readme, "go.sh": "python \\\n train.py $@", "data.sh": "wget"}
    files["fp16_on_8.sh"] = "torchrun --nproc_per_node=8 train.py"
    assert check(files)[1].splitlines()[-1] == f"  ampshim run {words}"


def test_what_the_readme_leaves_to_fill_in_is_named(check):
    output = check({"train.py": SCRIPT, "README.md": "python train.py --data <your data> -b 8 --out=PATH_TO_DIR"})[1]
    assert "says, fill in and add `--data <your data> --out=PATH_TO_DIR` to:" in output
    assert output.endswith("  ampshim run train.py -b 8\n")


@pytest.mark.parametrize(("readme", "is_named"), [("", True), ("python train.py --fp16", False)])
def test_a_switch_for_mixed_precision_is_named_if_the_command_lacks_it(readme, is_named, check):
    script = SCRIPT + "p.add_argument('--fp16', action='store_true')\np.add_argument('--amp-level')"
    assert ("The script's --fp16 turns on" in check({"train.py": script, "README.md": readme})[1]) == is_named


def test_arguments_that_the_script_requires_are_named(check):
    code = "p.add_argument('data')\np.add_argument('-c', '--cfg', required=True)\np.add_argument('rest', nargs='*')"
    output = check({"src/fit.py": code}, "src/fit.py")[1]
    assert "add data, --cfg, which" in output and output.endswith("  ampshim run src/fit.py\n")


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("nothing", "does not exist"),
        ("docs/notes.txt", "is not Python"),
        ("docs", "has no Python"),
        ("broken.py", "cannot be checked: broken.py:1: Python"),
    ],
)
def test_a_path_that_cannot_be_checked_is_an_error(path, cause, check, capsys):
    with pytest.raises(SystemExit) as raised:
        check({"docs/notes.txt": "", "broken.py": "("}, path)
    assert raised.value.code == 2 and f"{path} {cause}" in capsys.readouterr().err


def test_a_repos_control_characters_do_not_reach_the_terminal(check):
    assert "import imp  # \\x1b[2J\n" in check({"a.py": "import imp  # \x1b[2J"})[1]


def test_it_imports_neither_torch_nor_numpy_nor_the_repo(tmp_path):
    write(tmp_path, {"train.py": TRAIN + "import amp_C, apex.contrib\n    open('ran', 'w')"})
    code = """
        import sys
        from ampshim import cli
        assert cli.main(["check", "."]) == 1
        assert not {"torch", "numpy", "apex", "train"} & set(sys.modules)
        """
    process.run_code(code, cwd=tmp_path, env={"PYTHONPATH": str(process.ROOT)})
    assert os.listdir(tmp_path) == ["train.py"]


def test_a_repos_file_with_a_standard_modules_name_is_not_run(tmp_path):
    names = "bisect concurrent fnmatch logging multiprocessing pickle queue random signal socket string symtable"
    write(tmp_path, {f"repo/{name}.py": "open('ran', 'w')" for name in names.split()})
    # A spawned process imports from the current folder first, and so does one that `python -m` starts.
    program = """
        import multiprocessing, os, sys
        from ampshim import cli
        from ampshim.checking import surveying
        if __name__ == "__main__":
            multiprocessing.set_start_method("spawn")
            surveying._PARALLEL_FROM = 0
            sys.modules.pop("queue", None)
            sys.path.insert(0, os.getcwd())
            sys.exit(cli.main(["check", "."]))
        """
    write(tmp_path, {"program.py": program})
    process.run(str(tmp_path / "program.py"), cwd=tmp_path / "repo", env={"PYTHONPATH": str(process.ROOT)})
    assert not (tmp_path / "repo/ran").exists()


@pytest.mark.skipif(os.name != "posix", reason="the command is for a POSIX shell")
def test_the_last_line_runs_as_it_is(tmp_path):
    script = "from fractions import gcd\nif __name__ == '__main__':\n    print(gcd(4, 6))"
    write(tmp_path, {"old repo/train.py": script})
    line = process.run("-m", "ampshim", "check", "old repo", cwd=tmp_path).stdout.splitlines()[-1]
    shell = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1], shell=True))"
    assert process.run("-c", shell, line, cwd=tmp_path).stdout == "2\n"


def test_a_path_that_stdout_cannot_encode_is_escaped(tmp_path):
    write(tmp_path, {"训练.py": "import cPickle"})
    result = process.run("-m", "ampshim", "check", ".", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}, check=False)
    assert (result.returncode, result.stderr) == (1, "") and "\\u8bad\\u7ec3.py:1" in result.stdout


def test_a_closed_pipe_is_no_error(tmp_path):
    if process.quick:
        pytest.skip(process.NOT_QUICK)
    write(tmp_path, {"a.py": "from apex import amp"})
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [sys.executable, "-m", "ampshim", "check", str(tmp_path)]
        result = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, cwd=process.ROOT)
    assert (result.returncode, result.stderr) == (0, b"")


def real_problems(check, monkeypatch, code, **versions):
    monkeypatch.setattr(table, "ENTRIES", REAL_TABLE)
    monkeypatch.setattr(stack, "installed", lambda: {**dict.fromkeys(["python", "torch", "numpy"]), **versions})
    output = check({"a.py": f"import numpy as np, torch\n{code}"}, ".", "--json")[1]
    return [each["problem"] for each in json.loads(output)["findings"]]


@pytest.mark.parametrize(("numpy", "found"), [("1.23.5", []), ("1.26.4", ["np.bool"]), ("2.0.0", []), (None, [])])
def test_a_name_that_came_back_is_no_blocker(numpy, found, check, monkeypatch):
    assert real_problems(check, monkeypatch, "np.bool, np.long", numpy=numpy) == found


@pytest.mark.parametrize(
    ("problem", "refused", "sound"),
    [
        ("np.fromstring", "np.fromstring(data, np.uint8)", "np.fromstring(text, int, -1, ' ')"),
        ("np.fromstring", "np.fromstring(data, sep='')", "np.fromstring(text, sep=separator)"),
        ("np.sum", "np.sum(x.numel() for x in y)", "np.sum([x.numel() for x in y])"),
        ("np.stack", "np.vstack(\n    f(x)\n    for x in y)", "np.vstack([f(x) for x in y])"),
        ("np.stack", "np.stack(map(f, y), 1)", "np.stack(list(map(f, y)))"),
        ("np.stack", "np.hstack(named.values())", "np.hstack(frame.values)"),
        ("print-threshold", "np.set_printoptions(threshold=np.nan)", "np.set_printoptions(threshold=np.inf)"),
        ("dropped-defaults", "torch.linspace(0, f(1, 2))", "torch.linspace(0, 1, 5), torch.linspace(*a)"),
        ("dropped-defaults", "torch.logspace(0, 1, device=d)", "torch.logspace(0, 1, steps=5)"),
        ("conv-subclasses", CONV.format(""), CONV.format(", 'zeros'")),
        ("conv-subclasses", CONV.format(""), CONV.format(", padding_mode=mode")),
        ("np.load", "np.load(join(a, b), encoding='latin1').item()", "np.load(f, allow_pickle=True).item()"),
        ("np.load", "np.load(f).item()", "np.load(f), np.load(f)['step'].item(), np.load(f, None, True).item()"),
        ("default-tensor-type", DEFAULT.format("'torch.cuda.FloatTensor'"), DEFAULT.format("'torch.FloatTensor'")),
        ("default-tensor-type", DEFAULT.format("torch.cuda.HalfTensor"), DEFAULT.format("torch.DoubleTensor")),
        ("resize-of-data", "v.data.resize_(x.size()).copy_(x)", "v.resize_(x.size()).copy_(x.data)"),
        ("default-tensor-type", DEFAULT.format("torch.cuda.FloatTensor if gpu else None"), DEFAULT.format("")),
        ("resize-of-data", "x.data.resize_(3)", "x.data = x.data.resize_(3); self.data.resize_(4)"),
        ("resize-of-data", "self.boxes.data.resize_as_(x)", "data.resize_as_(x)"),
        ("stft", "torch.functional.stft(x, 4)", "torch.functional.stft(x, 4, return_complex=True)"),
        ("checkpoints", "torch.serialization.load(f)", "torch.export.load(f)"),
    ],
)
def test_a_call_is_judged_by_its_arguments(problem, refused, sound, check, monkeypatch):
    assert real_problems(check, monkeypatch, refused) == [problem]
    assert real_problems(check, monkeypatch, sound) == []


def test_each_condition_is_one_that_the_table_names():
    named = {sign.when for entry in REAL_TABLE for sign in entry.signs if isinstance(sign, Call) and sign.when}
    assert named == set(CONDITIONS)
