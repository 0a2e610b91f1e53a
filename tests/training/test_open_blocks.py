"""Steps, other passes and other blocks inside a `scale_loss` block give fp32's result, or the user is told."""

import contextlib
import gc
import io
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ampshim.core.base.compat import TORCH

from ..support.kit import SCALED, back, close, constant, needs_torch, ones, scale, sgd, told, total, unwarned

pytestmark = [needs_torch(1, 13), unwarned, SCALED]
LEFT_OUT, LATE = "no amp.scale_loss for this optimizer", "after a step inside amp.scale_loss"
SHARED = "another optimizer of the same weights"


class Script:
    """Two models, `a` and `b`, and an optimizer for each. With no `amp`, it runs in fp32."""

    def __init__(self, amp=None, level=None, *, shared=False, known=2, **options):
        self.amp, self.nets = amp, [constant(), constant()]
        self.a, self.b = self.nets
        self.first, self.second = sgd([self.a.weight]), sgd([self.b.weight, *[self.a.weight] * shared])
        self.both = [self.first, self.second]
        if amp:
            options = {"max_loss_scale": 8.0, **options}
            amp.initialize(self.nets, self.both[:known], opt_level=level, verbosity=0, **options)

    def loss(self, factor=1.0):
        return total(self.a, factor) + total(self.b, factor)

    def block(self, loss, optimizers, **options):
        return self.amp.scale_loss(loss, optimizers, **options) if self.amp else contextlib.nullcontext(loss)

    def back(self, loss, optimizers, **options):
        with self.block(loss, optimizers, **options) as scaled:
            scaled.backward()

    def run(self, habit):
        for _ in range(3):
            habit(self)
            for net in self.nets:
                net.zero_grad()
        return torch.stack([net.weight.float() for net in self.nets])


def use(*optimizers, to_none=True):
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad(set_to_none=to_none)


def stepping_at(net, optimizer):
    if TORCH < (2, 1):
        pytest.skip("torch has no hook that runs after a gradient is stored")
    return net.weight.register_post_accumulate_grad_hook(lambda _: use(optimizer))


def steps_inside(s):
    with s.block(s.loss(), s.both) as scaled:
        scaled.backward()
        use(*s.both, to_none=False)


def steps_inside_in_reverse(s):
    with s.block(s.loss(), s.both) as scaled:
        scaled.backward()
        use(s.second, s.first)


def one_step_inside(s):
    with s.block(s.loss(), s.both) as scaled:
        scaled.backward()
        s.first.step()
    s.second.step()


def steps_in_hooks(s):
    with stepping_at(s.a, s.first), stepping_at(s.b, s.second):
        s.back(s.loss(), s.both)


def sharer_steps_inside(s):
    with s.block(total(s.a), s.first) as scaled:
        scaled.backward()
        s.second.step()
    s.first.step()


def earlier_gradients_are_used_inside(s):
    s.back(total(s.b), s.second)
    with s.block(total(s.a), s.first) as scaled:
        scaled.backward()
        use(s.second, s.first)


def own_block_and_clip_inside(s):
    with s.block(total(s.a), s.first) as scaled:
        scaled.backward()
        s.back(total(s.b), s.second)
        torch.nn.utils.clip_grad_norm_(s.b.parameters(), 1.0)
        use(s.second, s.first)


def clip_and_step_of_another_inside(s):
    s.back(total(s.b), s.second)
    with s.block(total(s.a), s.first) as scaled:
        scaled.backward()
        torch.nn.utils.clip_grad_norm_(s.b.parameters(), 1.0)
        use(s.second, s.first)


def own_block_then_the_outer_pass_then_a_clip(s):
    with s.block(total(s.a), s.first) as scaled:
        s.back(total(s.b), s.second)
        scaled.backward()
        torch.nn.utils.clip_grad_norm_(s.b.parameters(), 1.0)
    use(*s.both)


def sharers_block_after_a_step(s):
    with s.block(total(s.a), s.first) as scaled:
        scaled.backward()
        use(s.first)
        s.back(s.loss(), s.second)
        torch.nn.utils.clip_grad_value_([s.a.weight, s.b.weight], 1.0)
    use(s.second)


def owner_steps_before_the_sharers_gradients_come(s):
    with s.block(s.loss(), s.both) as scaled:
        scaled.backward(inputs=[s.a.weight], retain_graph=True)
        s.first.step()
        scaled.backward(inputs=[s.b.weight])
    s.second.step()


def sharer_steps_before_the_pass(s):
    with s.block(total(s.a), s.first) as scaled:
        s.second.step()
        scaled.backward()
    s.first.step()


def nested_blocks_around_a_frozen_weight(s):
    s.a.requires_grad_(False)
    with s.block(total(s.a), s.first), s.block(s.loss(), s.second) as inner:
        inner.backward()
    use(*s.both)


def plain_pass_inside(s):
    with s.block(total(s.a), s.first) as scaled:
        scaled.backward()
        total(s.b).backward()
        use(*s.both)


def plain_pass_after_a_step(s):
    with s.block(total(s.a), s.first) as scaled:
        scaled.backward()
        use(s.first)
        total(s.a).backward()
        use(s.first)


def left_out_of_a_second_half(s, inside=False):
    hidden = s.b(ones())
    cut = hidden.detach().requires_grad_()
    with s.block(s.a(cut).float().sum(), s.first) as scaled:
        scaled.backward()
        (hidden * cut.grad).float().sum().backward()
        if inside:
            use(*s.both)
    use(*s.both)


def left_out_of_a_second_half_and_steps_inside(s):
    left_out_of_a_second_half(s, inside=True)


def left_out_in_a_checkpoint(s):
    hidden = checkpoint(s.b, ones().requires_grad_(), use_reentrant=True)
    with s.block(s.a(hidden).float().sum(), s.first) as scaled:
        scaled.backward()
        use(*s.both)


def left_out_is_given_gradients_after_its_step(s):
    with s.block(s.loss(), s.first) as scaled:
        s.second.step()
        (s.b.weight.grad,) = torch.autograd.grad(scaled, s.b.weight)
    use(s.second)


def left_out_of_an_inner_loss(s):
    with s.block(total(s.a), s.first), s.block(s.loss(), s.first) as inner:
        inner.backward()
        use(s.second)


def inner_pass_after_the_blocks(s):
    with s.block(total(s.a), s.first) as outer, s.block(s.a.weight.float().sum(), s.first) as inner:
        outer.backward()
    inner.backward()
    s.first.step()


def left_out_sharer_steps_after_a_late_pass(s):
    with s.block(total(s.a), s.first) as scaled:
        use(s.first)
        scaled.backward()
    use(s.second)


def pass_between_the_steps_of_sharers(s):
    with s.block(s.a.weight.float().sum(), s.both) as scaled:
        scaled.backward(retain_graph=True)
        s.first.step()
        scaled.backward()
        use(s.second)


def nested_blocks(s):
    with s.block(total(s.a), s.first) as outer, s.block(total(s.b), s.second) as inner:
        (outer + inner).backward()
    use(*s.both)


def new_block_after_a_step(s):
    with s.block(total(s.a), s.first) as scaled:
        scaled.backward()
        use(s.first)
        s.back(total(s.a), s.first)
    s.first.step()


def left_out_steps_inside(s):
    with s.block(s.loss(), s.first) as scaled:
        scaled.backward()
        use(*s.both)


def left_out_steps_in_a_hook(s):
    with stepping_at(s.b, s.second):
        s.back(s.loss(), s.first)
    s.first.step()


def left_out_of_a_derived_loss(s):
    with stepping_at(s.b, s.second), s.block(s.loss(), s.first) as scaled:
        (scaled / 2).backward()
    s.first.step()


def left_out_before_its_own_block(s):
    with s.block(s.loss(), s.first) as scaled:
        scaled.backward()
        s.back(total(s.b), s.second)
    use(*s.both)


def left_out_after_its_own_block(s):
    with s.block(s.loss(), s.first) as scaled:
        s.back(total(s.b), s.second)
        scaled.backward()
    use(*s.both)


def pass_after_a_step(s):
    with s.block(total(s.a), s.first) as scaled:
        use(s.first)
        scaled.backward()
    s.first.step()


def two_passes_and_steps(s):
    with s.block(s.a.weight.float().sum(), s.first) as scaled:
        for _ in range(2):
            scaled.backward(retain_graph=True)
            use(s.first)


def one_optimizer_in_two_hooks(s):
    with stepping_at(s.a, s.second), stepping_at(s.b, s.second):
        s.back(s.loss(), s.second)


def pass_after_the_block(s):
    with s.block(total(s.a), s.first) as scaled:
        pass
    scaled.backward()
    s.first.step()


def derived_pass_after_the_block(s):
    with s.block(total(s.a), s.first) as scaled:
        pass
    (scaled / 2).backward()
    s.first.step()


def sharer_steps_after_a_delay(s):
    s.back(total(s.a), s.first, delay_unscale=True)
    use(s.second, s.first)


def case(habit, *rest, **options):
    marks = [needs_torch(2, 0)] if "known" in options else []
    return pytest.param(habit, *rest, options, id="-".join([habit.__name__, *options]), marks=marks)


@pytest.mark.parametrize(
    ("habit", "options"),
    [
        case(steps_inside),
        case(steps_inside, shared=True),
        case(steps_inside_in_reverse),
        case(one_step_inside),
        case(steps_in_hooks),
        case(sharer_steps_after_a_delay, shared=True),
        case(earlier_gradients_are_used_inside),
        case(own_block_and_clip_inside),
        case(clip_and_step_of_another_inside),
        case(own_block_then_the_outer_pass_then_a_clip),
        case(sharers_block_after_a_step, shared=True),
        case(owner_steps_before_the_sharers_gradients_come, shared=True),
        case(sharer_steps_before_the_pass, shared=True),
        case(nested_blocks_around_a_frozen_weight, shared=True),
        case(nested_blocks),
        case(new_block_after_a_step),
    ],
)
def test_a_habit_is_right_and_not_warned(amp, level, habit, options):
    want = Script(**options).run(habit)
    assert close(Script(amp, level, **options).run(habit), want, 2e-3)


@pytest.mark.parametrize(
    ("habit", "cause", "options"),
    [
        case(left_out_steps_inside, LEFT_OUT),
        case(left_out_steps_inside, LEFT_OUT, known=1),
        case(left_out_steps_in_a_hook, LEFT_OUT),
        case(left_out_steps_in_a_hook, LEFT_OUT, known=1),
        case(left_out_of_a_derived_loss, LEFT_OUT),
        case(left_out_of_a_second_half, LEFT_OUT),
        case(left_out_of_a_second_half_and_steps_inside, LEFT_OUT),
        case(left_out_in_a_checkpoint, LEFT_OUT),
        case(left_out_is_given_gradients_after_its_step, LEFT_OUT),
        case(left_out_before_its_own_block, f"({LEFT_OUT}|not zeroed|were changed)"),
        case(left_out_after_its_own_block, f"({LEFT_OUT}|not zeroed|were changed)"),
        case(left_out_of_an_inner_loss, LEFT_OUT),
        case(steps_inside_in_reverse, SHARED, shared=True),
        case(sharer_steps_inside, SHARED, shared=True),
        case(left_out_sharer_steps_after_a_late_pass, SHARED, shared=True),
        case(inner_pass_after_the_blocks, f"({LATE}|were changed)"),
        case(sharer_steps_inside, LEFT_OUT, shared=True, known=1),
        case(sharer_steps_after_a_delay, LEFT_OUT, shared=True, known=1),
        case(pass_after_a_step, LATE),
        case(pass_between_the_steps_of_sharers, f"({SHARED}|were changed)", shared=True),
        case(two_passes_and_steps, LATE),
        case(one_optimizer_in_two_hooks, LATE, shared=True),
        case(nested_blocks, "share weights", shared=True),
        case(pass_after_the_block, f"({LATE}|were changed)"),
        case(derived_pass_after_the_block, f"({LATE}|were changed)"),
    ],
)
def test_a_habit_that_leaves_the_scale_on_is_told_of(amp, level, habit, cause, options):
    with told(cause):
        Script(amp, level, **options).run(habit)


@pytest.mark.parametrize("second_scale", [2.0, 8.0])
@pytest.mark.parametrize("crossing", ["outer", "inner", "neither"])
@pytest.mark.parametrize("is_summed", [False, True])
def test_a_loss_that_reaches_a_nested_block_of_another_scale_is_told_of(amp, level, second_scale, crossing, is_summed):
    def habit(s):
        losses = [s.loss() if crossing == name else total(net) for name, net in zip(("outer", "inner"), s.nets)]
        with s.block(losses[0], s.first) as outer, s.block(losses[1], s.second, loss_id=1) as inner:
            for scaled in [outer + inner] if is_summed else [outer, inner]:
                scaled.backward()
        use(*s.both)

    want, script = Script().run(habit), Script(amp, level, num_losses=2)
    amp.load_state_dict({**amp.state_dict(), "loss_scaler1": {"loss_scale": second_scale, "unskipped": 0}})
    is_right = second_scale == 8 or crossing == "neither"
    with contextlib.nullcontext() if is_right else told("another loss scale"):
        assert close(script.run(habit), want, 2e-3) is is_right


def test_a_pass_that_keeps_to_its_own_weights_may_have_another_scale_than_a_nested_block(amp, level):
    s = Script(amp, level, num_losses=2)
    amp.load_state_dict({**amp.state_dict(), "loss_scaler1": {"loss_scale": 2.0, "unskipped": 0}})
    with s.block(s.loss(), s.first) as outer, s.block(total(s.b), s.second, loss_id=1) as inner:
        outer.backward(inputs=[s.a.weight])
        inner.backward()
    use(*s.both)
    assert close(s.a.weight, 0.3, 1e-3) and close(s.b.weight, 0.3, 1e-3)


@needs_torch(2, 0)
def test_an_optimizer_that_amp_was_never_given_is_told_of_if_only_the_masters_were_unscaled(amp, level):
    script = Script(amp, level, shared=True, known=1)
    script.back(total(script.a), script.first)
    with told(LEFT_OUT) if level == "O2" else contextlib.nullcontext():
        script.second.step()
    assert level == "O2" or close(script.a.weight, 0.3, 1e-6)


@pytest.mark.parametrize(("habit", "cause"), [(plain_pass_inside, LEFT_OUT), (plain_pass_after_a_step, LATE)])
def test_a_plain_pass_in_a_block_may_carry_its_scale_so_it_is_told_of_but_still_trains(amp, level, habit, cause):
    want = Script().run(habit)
    with told(cause):
        assert close(Script(amp, level).run(habit), want, 2e-3)


def test_an_average_that_is_written_as_an_optimizer_is_not_warned(amp, level):
    class Average(torch.optim.Optimizer):
        def step(self):
            self.seen = self.param_groups[0]["params"][0].detach().clone()

    script = Script(amp, level)
    average = Average(script.a.parameters(), {})
    script.back(total(script.a), script.first)
    script.first.step()
    average.step()
    assert close(average.seen, 0.3, 1e-3)


def test_a_scaled_loss_that_keeps_its_graph_keeps_no_other_weights(amp, level):
    script = Script(amp, level)
    with script.block(total(script.a), script.both) as scaled:
        scaled.backward(retain_graph=True)
    unused = weakref.ref(next(amp.master_params(script.second)))
    del script
    gc.collect()
    assert unused() is None and scaled.grad_fn is not None


def test_the_scaled_loss_may_be_saved_and_differentiated_after_its_block(amp, level):
    script = Script(amp, level)
    with script.block(total(script.a), script.first) as scaled:
        scaled.backward(retain_graph=True)
    torch.save(scaled, io.BytesIO())
    assert close(torch.autograd.grad(scaled, script.a.weight, retain_graph=True)[0], 16)
    with told(LATE):
        scaled.backward()


def test_a_step_that_was_skipped_inside_the_block_does_not_cost_the_next_one(amp, level):
    script = Script(amp, level)
    for factor in (float("inf"), 1.0):
        with script.block(script.loss(factor), script.both) as scaled:
            scaled.backward()
            script.first.step()
            script.second.step()
        for optimizer in script.both:
            optimizer.zero_grad()
    assert close(script.a.weight, 0.3, 1e-3) and close(script.b.weight, 0.3, 1e-3)


def test_with_no_scale_a_step_in_the_block_is_told_of_only_if_it_lacks_a_masters_gradient(amp, level):
    want = Script(shared=True).run(steps_inside_in_reverse)
    with told(SHARED) if level == "O2" else contextlib.nullcontext():
        got = Script(amp, level, shared=True, loss_scale=1.0).run(steps_inside_in_reverse)
    assert close(got, want, 2e-3) is (level == "O1")


def test_a_sharers_step_in_a_hook_leaves_the_rest_of_the_pass_alone(amp, level):
    script = Script(amp, level, shared=True)
    with told(SHARED), stepping_at(script.a, script.first):
        script.back(script.b(ones()).float().sum() + total(script.a), script.second)
    script.second.step()
    assert close(script.b.weight, 0.3, 1e-3)


def test_left_out_sharers_are_kept_from_a_delayed_overflow_which_lowers_the_scale(amp, level):
    nets = [constant(), constant()]
    optimizers = [sgd(net.parameters()) for net in nets] + [sgd([net.weight for net in nets])]
    amp.initialize(nets, optimizers, opt_level=level, max_loss_scale=8.0, verbosity=0)
    back(amp, total(nets[0], float("inf")) + total(nets[1], float("inf")), optimizers[2], delay_unscale=True)
    use(*optimizers[:2])
    assert scale(amp) == 4 and all(close(net.weight, 0.5) for net in nets)


def delayed(s):
    s.back(s.loss(), s.both, delay_unscale=True)
    use(*s.both)


@pytest.mark.parametrize("habit", [steps_inside, one_step_inside, steps_in_hooks, delayed])
@pytest.mark.parametrize("spoiled", [(), (0,), (1,), (0, 1)])
def test_a_pass_moves_the_scale_once_however_many_optimizers_check_it(amp, level, habit, spoiled):
    script = Script(amp, level)
    for index in spoiled:
        script.nets[index].weight.register_hook(lambda grad: grad * float("inf"))
    habit(script)
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 4 if spoiled else 8, "unskipped": 0 if spoiled else 1}
    assert all(close(script.nets[index].weight, 0.5) for index in spoiled)
