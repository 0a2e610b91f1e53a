"""Watching a whole script for a few optimizer steps, in its own process or in the workers of `mp.spawn`."""

from __future__ import annotations

import functools
import os
import pickle
import tempfile
from pathlib import Path
from typing import Callable

from torch.multiprocessing.spawn import ProcessContext
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...core.base.protocols import Optimizer
from ...core.torch_patches.applying import When, apply
from ...patching import Args, Function, Kwargs, Patches
from .causes import Explanation
from .explain import NothingMeasured, conclude
from .recording import Recorder


class _Enough(BaseException):
    """Ends a watched script. It is no Exception, so that the script's own handlers let it by."""


def explain_script(start: Callable[[], None], steps: int) -> Explanation:
    """Run a script until enough optimizer steps have gone by."""
    patches = Patches()
    with tempfile.TemporaryDirectory(prefix="ampshim-") as folder:
        workers = Workers(Path(folder) / "explanation", steps)
        try:
            apply(When.SCRIPT, patches, workers)
            explanation = _watch(start, steps) or workers.explanation()
        finally:
            patches.undo()
    if explanation is None:
        raise NothingMeasured(
            "The script ended before its third optimizer.step(), so there was nothing to measure. Give it arguments "
            "under which it trains in this process or in those of mp.spawn, or call ampshim.explain(model, batch)."
        )
    return explanation


def _watch(start: Callable[[], object], steps: int) -> Explanation | None:
    watched: list[tuple[Optimizer, Recorder]] = []
    process = os.getpid()

    def after_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        # A forked child inherits this hook, and nothing there would catch what it raises.
        if os.getpid() != process:
            return
        if not watched:
            weight = next(weight for group in optimizer.param_groups for weight in group["params"])
            watched.append((optimizer, Recorder(weight.device, steps)))
        # A script may have several optimizers, so a training step is counted from one step of the first to its next.
        if optimizer is watched[0][0] and not watched[0][1].tick():
            raise _Enough

    hook = register_optimizer_step_post_hook(after_step)
    try:
        start()
    except _Enough:
        pass
    except SystemExit as exit:
        if exit.code:
            raise
    finally:
        hook.remove()
        for _, recorder in watched:
            recorder.close()
    return conclude(watched[0][1].recording, None) if watched and watched[0][1].recording.clocked else None


class Workers:
    """Each worker is watched, so that all stop at the same step. The first to end speaks for them, through a file."""

    def __init__(self, file: Path, steps: int) -> None:
        self.file, self.steps = file, steps

    def on_start(self, call: Function, _: None, args: Args, kwargs: Kwargs) -> object:
        if args:
            return call(functools.partial(self._work, args[0]), *args[1:], **kwargs)
        return call(
            **{name: functools.partial(self._work, arg) if name == "fn" else arg for name, arg in kwargs.items()}
        )

    def _work(self, function: Function, *args: object) -> None:
        explanation = _watch(functools.partial(function, *args), self.steps)
        if explanation is not None:
            # The file appears whole, however many workers write it.
            draft = self.file.with_name(str(os.getpid()))
            draft.write_bytes(pickle.dumps(explanation))
            draft.replace(self.file)

    def on_join(self, call: Function, context: ProcessContext, args: Args, kwargs: Kwargs) -> object:
        """The script must not go on as if its training were done."""
        try:
            result = call(*args, **kwargs)
            if not self.file.exists():
                return result
        except Exception:
            # A worker that waits for the others fails once they have been stopped.
            if not self.file.exists():
                raise
        for process in context.processes:
            # Many a script answers SIGTERM by saving a checkpoint, which would replace a real one.
            process.kill()
            process.join()
        raise _Enough

    def explanation(self) -> Explanation | None:
        return pickle.loads(self.file.read_bytes()) if self.file.exists() else None
