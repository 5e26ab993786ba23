"""Optimising and generating code for NVIDIA and the host, with the LLVM that MLIR brings."""

import ctypes
import weakref
from collections.abc import Iterator
from ctypes import byref, c_void_p

from tilewright.errors import CompileError
from tilewright.runtime.devices.libllvm import buffer, call, problem, text

_AGGRESSIVE, _POSITION_INDEPENDENT, _DEFAULT_MODEL = 3, 2, 0
_ASSEMBLY, _OBJECT = 0, 1
_OF_FUNCTION = -1
_NO_VECTORS = b"noimplicitfloat"


class Module:
    def __init__(self, source: str) -> None:
        self.context, self.handle, message = call("ContextCreate"), c_void_p(), c_void_p()
        weakref.finalize(self, call, "ContextDispose", self.context).atexit = False
        contents = buffer(source.encode())
        if call("ParseIRInContext", self.context, contents, byref(self.handle), byref(message)):
            raise RuntimeError(f"LLVM cannot read what lowering built: {text(message)}")

    def __str__(self) -> str:
        return text(call("PrintModuleToString", self.handle))

    def definitions(self) -> Iterator[int]:
        function = call("GetFirstFunction", self.handle)
        while function:
            if not call("IsDeclaration", function):
                yield function
            function = call("GetNextFunction", function)


class Machine:
    def __init__(self, triple: str, cpu: str, features: str) -> None:
        self._triple, target, message = triple.encode(), c_void_p(), c_void_p()
        if call("GetTargetFromTriple", self._triple, byref(target), byref(message)):
            raise CompileError(f"this build of LLVM cannot compile for {cpu}: {text(message)}")
        names = self._triple, cpu.encode(), features.encode()
        modes = _AGGRESSIVE, _POSITION_INDEPENDENT, _DEFAULT_MODEL
        self._handle = call("CreateTargetMachine", target, *names, *modes)
        weakref.finalize(self, call, "DisposeTargetMachine", self._handle).atexit = False

    def optimize(self, source: str, level: int, unroll: bool) -> Module:
        # A named pipeline turns the vectorisers on whatever its options say, but they skip
        # functions with this attribute.
        module = self._parsed(source)
        kind = call("GetEnumAttributeKindForName", _NO_VECTORS, len(_NO_VECTORS))
        attribute = call("CreateEnumAttribute", module.context, kind, 0)
        for function in module.definitions():
            call("AddAttributeAtIndex", function, _OF_FUNCTION, attribute)
        self._run(module, f"default<O{level}>", unroll)
        for function in module.definitions():
            call("RemoveEnumAttributeAtIndex", function, _OF_FUNCTION, kind)
        return module

    def tidy(self, source: str) -> Module:
        module = self._parsed(source)
        self._run(module, "function(simplifycfg,instcombine<no-verify-fixpoint>)", unroll=False)
        return module

    def emit_assembly(self, module: Module) -> str:
        return self._emit(module, _ASSEMBLY).decode()

    def emit_object(self, module: Module) -> bytes:
        return self._emit(module, _OBJECT)

    def _parsed(self, source: str) -> Module:
        module, layout = Module(source), call("CreateTargetDataLayout", self._handle)
        call("SetTarget", module.handle, self._triple)
        call("SetModuleDataLayout", module.handle, layout)
        call("DisposeTargetData", layout)
        return module

    def _run(self, module: Module, passes: str, unroll: bool) -> None:
        options = call("CreatePassBuilderOptions")
        call("PassBuilderOptionsSetLoopUnrolling", options, unroll)
        call("PassBuilderOptionsSetLoopInterleaving", options, unroll)
        error = call("RunPasses", module.handle, passes.encode(), self._handle, options)
        call("DisposePassBuilderOptions", options)
        if error:
            raise RuntimeError(f"LLVM cannot run {passes}: {problem(error)}")

    def _emit(self, module: Module, kind: int) -> bytes:
        message, result = c_void_p(), c_void_p()
        outputs = byref(message), byref(result)
        if call("TargetMachineEmitToMemoryBuffer", self._handle, module.handle, kind, *outputs):
            raise RuntimeError(f"LLVM cannot generate code: {text(message)}")
        data = ctypes.string_at(call("GetBufferStart", result), call("GetBufferSize", result))
        call("DisposeMemoryBuffer", result)
        return data
