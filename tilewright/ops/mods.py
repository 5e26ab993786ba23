"""Finds which attributes a mod reads, before autograd is told what the call's tensors are."""

import contextlib
from typing import Any

import tilewright as tw
from tilewright.errors import Error
from tilewright.jit.structures import arrays_in
from tilewright.language.values import pieces

NAMES = "score_mod", "mask_mod"


@tw.kernel
def try_mod(mod: Any, *, name: str) -> None:
    (b, h), steps = tw.grid(1, 1), tw.arange(2)
    scores = [tw.zeros((2, 2))] if name == "score_mod" else []
    given = pieces.hide(name, [*scores, b, h, steps[:, None], steps[None, :]])
    with tw.wrapping(*given):
        mod(*given)


def arrays_of(mod: Any, name: str, learning: bool = False) -> dict[str, Any]:
    """Those that a kernel would take from it. If it captures objects, only a build can tell.

    When `learning`, no tensor that requires grad stays compile-time, where it would get none.
    """
    with contextlib.suppress(Error):  # the op will raise it, in its own words
        while (found := arrays_in(mod, name))[1].objects:
            call, fixed = try_mod.specialiser.flatten([mod], {"name": name})
            call.formulas = {}
            try_mod.specialiser.exact_variant(call, fixed, "cpu")
            opened = call.captured.objects.values() if learning else ()
            if not sum(x.take_learned() for x in opened):
                return arrays_in(mod, name)[0]
        return found[0]
    return {}
