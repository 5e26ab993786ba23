"""Registers one library op with PyTorch, from its row in the table."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from tilewright.errors import LaunchError
from tilewright.ops.dispatch import holds_dtensor
from tilewright.ops.pytorch import flops, pins, tracking
from tilewright.ops.pytorch.slots import Kind, Slots
from tilewright.ops.pytorch.templates import as_tensor
from tilewright.ops.pytorch.tracking import Derivative, tensors_in
from tilewright.runtime.replay.tape import conditions

NAMESPACE = "tilewright"
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
_FLOATS = torch.float16, torch.bfloat16, torch.float32
# An exported program passes slots by position, so new ones go at the end, in this order.
_LATER = (
    *(f"{x}_mod_{kind}" for x in ("score", "mask") for kind in ("integers", "floats")),
    *("kv_lens", "block_table", "origin", "learned"),
    *(f"{x}_{part}" for x in "abwx" for part in ("zeros", "outer", "outer_tensor")),
)

OPS: dict[str, "CustomOp"] = {}  # each joins when it is made


@dataclass
class CustomOp:
    plain: Callable[..., Any]  # the implementation, which gives the op its name
    kinds: Mapping[str, Kind]  # of its parameters
    results: int
    fake: Callable[..., Any]  # from slots by name, results of the right shapes and types
    derivative: Derivative | None = None
    lowered: tuple[str, ...] = ()  # the slots that autocast converts
    mutated: tuple[str, ...] = ()  # the slots that it writes
    later: tuple[str, ...] = ()  # the slots that follow its first ones, before any of _LATER
    ends_in_list: bool = False  # of more results
    # The implementation's result as the op's tensors, and those again as what the caller expects.
    run: Callable[..., Any] = lambda plain, arguments: plain(**arguments)
    finish: Callable[..., Any] = lambda results, arguments: results
    shortcut: Callable[..., Any] | None = None  # gives some eager calls' results, and else None

    def __post_init__(self) -> None:
        self.name = self.plain.__name__
        self._signature = inspect.signature(self.plain)
        parameters = self._signature.parameters.values()
        self._positional = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
        self._required = tuple(
            x.name for x in parameters if x.default is x.empty and x.kind is not x.VAR_KEYWORD
        )
        owners = {x: name for name, kind in self.kinds.items() for x in kind.declarations(name)}
        places = {x: n for n, x in enumerate((*self.later, *_LATER))}
        declared = sorted(owners, key=lambda x: ("=" in x, places.get(_name_in(x), -1)))
        self._slots = {_name_in(x): owners[x] for x in declared}  # to their arguments
        self._takes_out = "out" in self._signature.parameters and "out" not in self.kinds
        results = ["Tensor"] * self.results + ["Tensor[]"] * self.ends_in_list
        self._register(f"({', '.join(declared)}) -> ({', '.join(results)})")
        OPS[self.name] = self

    def _register(self, schema: str) -> None:
        qualified = f"{NAMESPACE}::{self.name}"
        op = torch.library.custom_op(
            qualified, self._dispatched, mutates_args=self.mutated, schema=schema
        )
        op.register_fake(lambda *values: self.fake(**self._named(values)))
        if not self.mutated:
            op.register_autograd(self._backward, setup_context=self._save)
        packet = getattr(getattr(torch.ops, NAMESPACE), self.name)
        self.overload = packet.default
        if self.name in flops.FORMULAS:
            flops.register(packet, flops.FORMULAS[self.name], self._named)
        if self.lowered:
            for device, key in _AUTOCAST_KEYS.items():
                torch.library.impl(qualified, key, functools.partial(self._autocast, device))

    def call(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """Take the implementation's arguments, and give its result. Dynamo traces this."""
        if self.shortcut is not None and not torch.compiler.is_compiling():  # noqa: SIM102
            if (result := self.shortcut(positional, named)) is not None:
                return result
        arguments = dict(zip(self._positional, positional))
        arguments.update(named)
        is_short = any(name not in arguments for name in self._required)
        if is_short or len(arguments) != len(positional) + len(named):
            self._signature.bind(*positional, **named)  # raises Python's own error
        out = arguments.pop("out", None) if self._takes_out else None
        if out is not None and "out_dtype" in self.kinds and arguments.get("out_dtype") is None:
            arguments["out_dtype"] = as_tensor(out, "out", may_be_written=True).dtype
        slots: dict[str, Any] = {}
        for name, value in arguments.items():
            if name not in self.kinds:
                known = ", ".join(self.kinds)
                raise LaunchError(f"{self.name} has no option '{name}'; it has {known}")
            if value is not None or not self.kinds[name].has_default():
                slots.update(self.kinds[name].pack(name, value))
        slots = {name: x for name, x in slots.items() if x is not None}
        results = self._apply(slots) if out is None else self._into(out, slots)
        return self.finish(results, arguments)

    def _into(self, out: Any, slots: dict[str, Any]) -> Any:
        """As in PyTorch, autocast leaves such a call alone, unless `out` has its type."""
        tensor = as_tensor(out, "out", may_be_written=True)
        device = tensor.device.type
        is_cast = device in _AUTOCAST_KEYS and torch.is_autocast_enabled(device)
        if is_cast and tensor.dtype != torch.get_autocast_dtype(device):
            with torch.autocast(device, enabled=False):
                return self._into(out, slots)
        results = self._apply(slots)
        _copy(results if self.results == 1 else results[0], tensor)
        return out if self.results == 1 else (out, *results[1:])

    def __call__(self, /, *values: Any, **named: Any) -> Any:
        """Take slots and give results as the registered op does."""
        return self._apply(self._named(values) | {n: x for n, x in named.items() if x is not None})

    def _apply(self, slots: dict[str, Any]) -> Any:
        held = tensors_in(slots)
        refuse_tangents(self.name, held)
        is_tracked = torch.is_grad_enabled() and tracking.wants_gradients(
            self.name, self.derivative, slots, held
        )
        is_seen = torch.compiler.is_compiling() or tracking.is_watched([x for _, x in held])
        if is_seen or (is_tracked and self.ends_in_list):
            return self._dispatch(slots, held)
        if torch._C._is_any_autocast_enabled() and self.lowered:
            device = held[0][1].device.type
            if device in _AUTOCAST_KEYS and torch.is_autocast_enabled(device):
                held = tensors_in(slots := self._lowered(device, slots))
        if not is_tracked:
            return self._launch(slots)
        call = self._launch, self.derivative, slots, held
        return tracking.Eager.apply(call, *[x for _, x in held])

    def _dispatch(self, slots: dict[str, Any], held: tracking.Held) -> Any:
        if not torch.compiler.is_compiling():
            flops.inform_counters()
            for name, x in held:
                if x.is_nested:
                    raise LaunchError(f"'{name}' is a nested tensor; pass a dense, strided one")
                if x.requires_grad and torch._C._functorch.is_gradtrackingtensor(x):
                    raise LaunchError(
                        f"torch.func cannot differentiate {self.name}; use torch.autograd.grad"
                    )
        if holds_dtensor([x for _, x in held]):
            from tilewright.ops.pytorch import sharding  # not every build has torch.distributed

            return sharding.on_shards(self.name, self.overload, slots)
        return self.overload(**slots)

    def _named(self, values: Sequence[Any]) -> dict[str, Any]:
        """The slots that are filled."""
        return {name: x for name, x in zip(self._slots, values) if x is not None}

    def _dispatched(self, *values: Any) -> Any:
        return self._launch(self._named(values))

    def _launch(self, slots: Slots) -> Any:
        arguments = dict.fromkeys(self._required)
        for slot in slots:
            if arguments.get(name := self._slots[slot]) is None:
                arguments[name] = self.kinds[name].unpack(name, slots)
        pinned = pins.attached(slots["lse"]) if "lse" in slots else ()
        run = pins.pinned(pinned)(self.run) if pinned else self.run
        with conditions() as read:
            results = run(self.plain, arguments)
        if read and self.results == 2:
            pins.attach(results[1], read)
        return results

    def _lowered(self, device: str, slots: dict[str, Any]) -> dict[str, Any]:
        dtype = torch.get_autocast_dtype(device)
        return slots | {x: slots[x].to(dtype) for x in self.lowered if slots[x].dtype in _FLOATS}

    def _autocast(self, device: str, *values: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return self.overload(**self._lowered(device, self._named(values)))

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        held = tensors_in(slots := self._named(inputs))
        tracking.wants_gradients(self.name, self.derivative, slots, held)
        tracking.save(ctx, self.derivative, slots, held, output)

    def _backward(self, ctx: Any, *arriving: Any) -> tuple[Any, ...]:
        needs = dict(zip(self._slots, ctx.needs_input_grad))
        found = tracking.gradients(ctx, {name: x for name, x in needs.items() if x}, arriving)
        return tuple(
            found.get(name, [None] * len(need) if isinstance(need, list) else None)
            for name, need in needs.items()
        )


def _name_in(declaration: str) -> str:
    return declaration.split()[1].partition("=")[0]


def refuse_tangents(op: str, named: Iterable[tuple[str, Any]]) -> None:
    """PyTorch would drop them without a word."""
    if forward_ad._current_level < 0:
        return
    for name, x in named:
        if isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise LaunchError(f"{name} has a tangent, but {op} has no forward-mode gradients")


def _copy(result: Any, out: Any) -> None:
    """The custom op stays functional, so autograd and graphs need no other form of it."""
    if out.dtype != result.dtype or out.shape != result.shape or out.device != result.device:
        raise LaunchError(
            f"out is {out.dtype} {tuple(out.shape)} on {out.device}, "
            f"but the result is {result.dtype} {tuple(result.shape)} on {result.device}"
        )
    out.copy_(result)
