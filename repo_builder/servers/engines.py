"""Docker and Podman, through their command lines: images, and containers that cannot outlive us."""

import contextlib
import csv
import hashlib
import io
import json
import logging
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from repo_builder.errors import UnavailableError, brief
from repo_builder.servers import gpu
from repo_builder.servers.gpu import Gpu
from repo_builder.system.processes import Guarded

log = logging.getLogger(__name__)
#: On every container that we start. Its value names the machine, and the container's name the process.
LABEL = "build-repo.host"
_NAME = re.compile(r"build-repo-(\d+)-(\d+)-[0-9a-f]{8}")
_PATIENCE = 120.0  # for a command that only asks something
_WAKE = {"docker": "Start Docker, or use Podman.", "podman": "See what `podman info` says."}


@dataclass(frozen=True)
class Image:
    name: str
    id: str
    entrypoint: tuple[str, ...]

    @property
    def runs_its_arguments(self) -> bool:
        """NVIDIA's entry point sets up CUDA's compatibility libraries, and then runs them. Another might not."""
        return not self.entrypoint or self.entrypoint[0].endswith("nvidia_entrypoint.sh")


class Obstacle(NamedTuple):
    reason: str
    fix: str


@dataclass(frozen=True)
class Engine:
    name: str  # "docker" or "podman"

    def _ask(self, *words: str) -> subprocess.CompletedProcess[str]:
        command = [self.name, *words]
        try:
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_PATIENCE, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return subprocess.CompletedProcess(command, 127, "", str(error))

    def _address(self) -> str:
        """Where its daemon listens. Podman needs none."""
        if self.name == "podman":
            return os.environ.get("CONTAINER_HOST", "")
        context = self._ask("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
        return os.environ.get("DOCKER_HOST") or context.stdout.strip()

    def absence(self) -> Obstacle | None:
        """Why this engine is not on this machine, as far as can be told without waking it."""
        if not shutil.which(self.name):
            return Obstacle(f"{self.name} is not installed", "Install Docker or Podman: one is enough.")
        address = self._address()
        if self.name == "docker" and not address:  # as when `docker` is an alias of Podman
            return Obstacle("docker names no daemon", _WAKE[self.name])
        if address.startswith("unix://"):
            socket_file = Path(address.removeprefix("unix://"))
            if os.path.lexists(socket_file):
                return None
            return Obstacle(f"{self.name} has no daemon at {socket_file}", _WAKE[self.name])
        if address and not re.match(r"\w+://(\w+@)?(localhost|127\.0\.0\.1)\b", address):
            reason = f"{self.name} runs on another machine, which cannot mount this one's folders"
            return Obstacle(reason, "Point it at this machine, or run build-repo on that one.")
        return None

    def obstacle(self) -> Obstacle | None:
        """Why this engine cannot run containers, if it cannot."""
        if absence := self.absence():
            return absence
        asked = self._ask("ps", "--quiet")
        if not asked.returncode:
            return None
        fix = _WAKE[self.name]
        if self.name == "docker" and "denied" in asked.stderr:
            fix = "Join the docker group, and log in again."
        return Obstacle(f"{self.name} does not work: {last_words(asked.stderr)}", fix)

    def version(self) -> str:
        number = re.search(r"\d+\.\d+[\w.]*", self._ask("--version").stdout)
        return number[0] if number else "of unknown version"

    def image(self, name: str) -> Image | None:
        """None if the image is not on this machine."""
        asked = self._ask("image", "inspect", name)
        if asked.returncode:
            return None
        facts = json.loads(asked.stdout)[0]
        return Image(name, facts["Id"], tuple((facts.get("Config") or {}).get("Entrypoint") or ()))

    def images(self) -> list[str]:
        return sorted(set(self._ask("images", "--format", "{{.Repository}}:{{.Tag}}").stdout.split()))

    def pull(self, name: str) -> Image:
        log.info("Pulling %s with %s, once", name, self.name)
        command = [self.name, "pull", name]
        cause = "its message is above"
        if os.isatty(2):  # the engine draws its own progress bars
            with Guarded(command, output=2, grace=3) as process:
                process.wait()
        else:
            reading, writing = os.pipe()
            with Guarded(command, output=writing, grace=3) as process, os.fdopen(reading, errors="replace") as lines:
                os.close(writing)
                for line in filter(None, map(brief, lines)):
                    log.info("  %s", line)
                    cause = line
                process.wait()
        if image := self.image(name):
            return image
        raise UnavailableError(
            f"{self.name} cannot pull {name} ({cause}). Check the name, the network and `{self.name} login`, "
            "or name another with --image."
        )

    def gpu_flags(self, gpus: Sequence[Gpu]) -> list[str]:
        """Podman takes GPUs as CDI devices. With none, CUDA is kept from any that the engine adds by default."""
        visible = f"--env=CUDA_VISIBLE_DEVICES={gpu.visible(gpus)}"
        if not gpus:
            return [visible]
        if self.name == "docker":
            return ["--gpus=all", visible]
        return ["--device=nvidia.com/gpu=all", visible]

    def start(
        self, image: Image, flags: Sequence[str], command: Sequence[str], output: IO[bytes], save_as: str | None = None
    ) -> Guarded:
        """Run a container that is removed when the result is stopped, or we die. `save_as` keeps it as an image."""
        name = f"build-repo-{os.getpid()}-{int(time.time())}-{uuid.uuid4().hex[:8]}"
        words = [self.name, "run", f"--name={name}", f"--label={LABEL}={_this_machine()}", "--pull=never"]
        # With its labels on, SELinux would refuse every mount, short of relabelling the user's files.
        words += ["--stop-timeout=1", "--security-opt=label=disable", *flags]
        if not image.runs_its_arguments:
            words.append("--entrypoint=")
        words += [image.id, *command]
        if save_as:
            words = ["/bin/sh", "-c", f"{shlex.join(words)} && {shlex.join([self.name, 'commit', name, save_as])}"]
        return Guarded(words, output=output, grace=3, cleanup=[self.name, "rm", "--force", "--volumes", name])

    def run(
        self,
        image: Image,
        flags: Sequence[str],
        command: Sequence[str],
        timeout: float = _PATIENCE,
        save_as: str | None = None,
    ) -> tuple[int, str]:
        """Run a container to its end. Returns its exit status and all that it printed."""
        with tempfile.TemporaryFile() as output, self.start(image, flags, command, output, save_as) as process:
            try:
                code = process.wait(timeout)
            except subprocess.TimeoutExpired:
                return 124, f"it did not end within {timeout:g} s"
            output.seek(0)
            return code, output.read().decode(errors="replace")

    def remove_abandoned(self) -> None:
        """Remove the containers whose process is gone, as after a power cut or a kill of its whole session."""
        listed = self._ask("ps", "--all", f"--filter=label={LABEL}={_this_machine()}", "--format={{.Names}}")
        for name in listed.stdout.split():
            owner = _NAME.fullmatch(name)
            if owner and not _lives(int(owner[1]), int(owner[2])):
                log.info("Removing the container %s, which a killed build left", name)
                self._ask("rm", "--force", "--volumes", name)


ENGINES = (Engine("docker"), Engine("podman"))


def mount(source: Path, target: str, *, writable: bool = False) -> str:
    """Unlike --volume, --mount takes a path with a colon. Both engines read its value as one line of CSV."""
    line = io.StringIO()
    fields = ["type=bind", f"source={source.resolve()}", f"target={target}"]
    if not writable:
        fields.append("readonly")
    csv.writer(line).writerow(fields)
    return "--mount=" + line.getvalue().removesuffix("\r\n")


def last_words(text: str) -> str:
    """The line of an engine's or a tool's output that says what went wrong."""
    lines = [line for line in text.splitlines() if line.strip() and "--help" not in line]
    telling = [line for line in lines if re.search("error", line, re.IGNORECASE)]
    return brief((telling or lines or ["it printed nothing"])[-1], 240).rstrip(".")


def _this_machine() -> str:
    """Process ids mean something only on one host and in one namespace, and several may share a daemon."""
    namespace = 0
    with contextlib.suppress(OSError):
        namespace = Path("/proc/self/ns/pid").stat().st_ino
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:12]


def _lives(pid: int, since: int) -> bool:
    """A process that is younger than the container has only inherited the id. The minute allows for clock changes."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < since + 60
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
