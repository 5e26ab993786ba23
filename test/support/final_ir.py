"""For tests of what the passes decide, which need no lowering and no assembler."""


def final_ir(kernel, *arguments, target="sm_90a", **constants):
    """The buffered IR. A simulated call with such arguments shares this compile."""
    on_host = [x.cpu() if hasattr(x, "cpu") else x for x in arguments]
    return kernel.specialiser.variant_on(on_host, constants, target).final_ir
