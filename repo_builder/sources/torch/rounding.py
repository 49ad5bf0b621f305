"""Round as another runtime may."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

_SATURATING = ("sigmoid", "tanh", "erf")


class Interceptor(TorchDispatchMode):
    """Sees each operator that runs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import the compiler, which takes seconds in each fork


class _Jitter(Interceptor):
    """Moves the result of each saturating function up or down, by one step of 1."""

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__.removesuffix("_") in _SATURATING:
            signs = torch.randint(2, result.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            result.add_(signs * torch.finfo(result.dtype).eps)
        return result


@contextlib.contextmanager
def otherwise() -> Iterator[None]:
    """ONNX Runtime's sigmoid and its like are right to a step of 1, where torch's are to a step of their own value.

    So a shut gate is 1e-7 there and 1e-30 here, which shows once it multiplies a huge value. A float64 run of the
    native model would not tell: it agrees with torch's.
    """
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), _Jitter():  # type: ignore[no-untyped-call]
        yield
