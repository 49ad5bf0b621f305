"""What the models on the build's server take of the GPUs' memory, by how much less of it is free."""

from dataclasses import dataclass

from repo_builder.options import BuildOptions
from repo_builder.servers import gpu


@dataclass
class Meter:
    options: BuildOptions
    is_on: bool
    _free: int | None = None

    def free(self) -> int | None:
        return gpu.free_mb(self.options.gpus) if self.is_on else None

    def read(self) -> int | None:
        """The MiB that have gone since the last reading."""
        before = self._free
        self._free = self.free()
        if before is None or self._free is None:
            return None
        return max(0, before - self._free)

    def excess(self, taken: int | None) -> str | None:
        limit = self.options.max_gpu_memory_mb
        if limit and taken and taken > limit:
            return f"it is out of memory: it takes {taken} MiB of each GPU, over --max-gpu-memory-mb {limit}"
        return None
