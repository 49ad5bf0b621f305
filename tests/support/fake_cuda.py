"""A stand-in for CUDA in torch, with its rules for processes. A tensor "on the GPU" is a copy on the CPU.

As with the real one, it starts at its first use, cannot be used in a fork of a process that has started it, and after
a device-side assert fails every call of that process.
"""

import os

import torch

_real_to = torch.Tensor.to


class FakeCuda:
    def __init__(self):
        self.started_in = None
        self.is_broken = False
        self.has_room = True
        self._copies = []

    def install(self, set_attribute=setattr):
        def to(tensor, *args, **kwargs):
            if not (args and str(args[0]).startswith("cuda")):
                return _real_to(tensor, *args, **kwargs)
            self.use()
            if not self.has_room:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            self._copies.append(tensor.detach().clone())
            return self._copies[-1]

        set_attribute(torch.Tensor, "to", to)
        set_attribute(torch.cuda, "is_available", lambda: True)
        set_attribute(torch.cuda, "synchronize", self.use)
        return self

    def use(self):
        if self.started_in not in (None, os.getpid()):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, ...")
        self.started_in = os.getpid()
        if self.is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def holds(self, tensor):
        return any(copy.data_ptr() == tensor.data_ptr() for copy in self._copies)

    def assert_on_the_device(self):
        self.is_broken = True
        self.use()
