"""What autograd keeps of an op's call, and how that gives gradients.

The dispatcher and `Eager` both come here. The dispatcher's own wrapper costs many times as much as
a launch, so only calls that something traces take it.
"""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.errors import LaunchError
from tilewright.ops.pytorch import pins, templates
from tilewright.ops.pytorch.slots import Slots

Held = Sequence[tuple[str, Any]]  # each tensor, and its slot

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


@dataclass(frozen=True)
class Derivative:
    """`formula(slots, results, gradients of the results, wanted slots)` gives gradients by slot.

    A wanted slot that is a list has a flag for each tensor.
    """

    formula: Callable[..., Mapping[str, Any]]
    of: tuple[str, ...]  # the slots that have gradients
    refused: Mapping[str, str] = field(default_factory=dict)  # arguments, and what to do instead


def tensors_in(slots: Slots) -> Held:
    held = []
    for name, x in slots.items():
        if isinstance(x, list):
            held += [(name, each) for each in x if isinstance(each, torch.Tensor)]
        elif isinstance(x, torch.Tensor):
            held.append((name, x))
    return held


def is_watched(tensors: Sequence[Any]) -> bool:
    """Whether a mode, a tracer, a transform or a subclass of tensors must see an op."""
    state = torch._C
    if state._len_torch_dispatch_stack() or state._is_tracing():
        return True
    is_plain = _PLAIN.issuperset(map(type, tensors))
    return not is_plain or state._are_functorch_transforms_active() or tensors[0].is_meta


def refuse_double_backward(op: str, *_: Any) -> Any:
    raise LaunchError(f"{op} has no double backward; differentiate it without create_graph=True")


def without_repeats(gradient: Any) -> Any:
    """That of a `sum` has strides of 0, and kernels would copy it element by element."""
    return gradient.contiguous() if 0 in gradient.stride() else gradient


def wants_gradients(op: str, derivative: Derivative | None, slots: Slots, held: Held) -> bool:
    """Whether any tensor requires grad. It is an error if one cannot have it."""
    wanting = [(slot, x) for slot, x in held if x.requires_grad]
    if not wanting:
        return False
    if derivative is not None:
        for name, x in slots.items():
            if remedy := derivative.refused.get(argument := name.removesuffix("_tensor")):
                raise LaunchError(f"{op} cannot give gradients with {argument}; {remedy}")
            dtype = x.dtype if isinstance(x, torch.Tensor) else x
            if isinstance(dtype, torch.dtype) and dtype.itemsize == 1 and dtype.is_floating_point:
                raise LaunchError(
                    f"{op} cannot give gradients in fp8, and {name} is fp8; "
                    "convert it to bf16 or f16"
                )
    for slot, x in wanting:
        if derivative is None or slot not in derivative.of:
            lacks = "gradients" if derivative is None else "gradient for it"
            raise LaunchError(
                f"{_label(slots, slot, x)} requires grad, but {op} has no {lacks}; "
                "detach it, or call under torch.no_grad()"
            )
    return True


def _label(slots: Slots, slot: str, tensor: Any) -> str:
    """What the caller knows a tensor as."""
    if not slot.endswith("_captures"):
        return slot.removesuffix("_tensor").replace("_outer", ".tensor_scale")
    paths = templates.paths_in(slots[slot.removesuffix("_captures")])
    return next(path for path, x in zip(paths, slots[slot]) if x is tensor)


def save(ctx: Any, derivative: Derivative | None, slots: Slots, held: Held, output: Any) -> None:
    # A lone result is not saved, so that it can be changed in place.
    results = [x for x in output if type(x) is not list] if type(output) is tuple else []
    others, tensors = dict(slots), []
    for name, x in held:
        others[name] = [] if type(slots[name]) is list else None
        # The caller may advance a seed in place before the backward pass.
        tensors.append(x.clone() if name == "seed_tensor" else x)
    ctx.save_for_backward(*tensors, *results)
    ctx.set_materialize_grads(False)
    read = pins.attached(results[1]) if results else ()  # a hook may save a copy of the LSE
    # Autograd's own thread would not see the caller's `target` or `simulate` block.
    ctx.call = derivative, others, [name for name, _ in held], read, contextvars.copy_context()


def gradients(ctx: Any, wanted: Slots, arriving: Sequence[Any]) -> Mapping[str, Any]:
    derivative, others, names, read, context = ctx.call
    saved = ctx.saved_tensors
    if all(x is None for x in arriving):
        return {}
    dense = [without_repeats(x) if torch.is_tensor(x) else x for x in arriving]
    formula = pins.pinned(read)(derivative.formula) if read else derivative.formula
    if torch._C._is_any_autocast_enabled():  # the saved tensors have the forward call's types
        formula = torch.autocast(saved[0].device.type, enabled=False)(formula)
    slots = _filled(others, names, saved)
    return context.run(formula, slots, saved[len(names) :], dense, wanted)


def _filled(others: Slots, names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    slots = dict(others)
    for name, x in zip(names, values):
        slots[name] = x if others[name] is None else [*slots[name], x]
    return slots


class Eager(torch.autograd.Function):
    """Takes `(launch, derivative, slots, held)`, and then the held tensors again."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Any) -> Any:
        launch, derivative, slots, held = call
        output = launch(slots)
        save(ctx, derivative, slots, held, output)
        return output

    @staticmethod
    def backward(ctx: Any, *arriving: Any) -> Any:
        _, others, names, *_ = ctx.call
        needs = _filled(others, names, ctx.needs_input_grad[1:])
        wanted = {name: needs[name] for name, need in zip(names, ctx.needs_input_grad[1:]) if need}
        found = gradients(ctx, wanted, arriving)
        lists = {name: iter(x) for name, x in found.items() if type(x) is list}
        return None, *[next(lists[x]) if x in lists else found.get(x) for x in names]
