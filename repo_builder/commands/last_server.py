"""The server that a finished build ran on, for the commands that serve its candidates again."""

from collections.abc import Mapping

from repo_builder.domain import BuildResult
from repo_builder.options import make_options
from repo_builder.servers.choice import choose_launcher
from repo_builder.servers.server import Launcher


def launcher_of(result: BuildResult, server_flags: Mapping[str, object]) -> Launcher:
    """The build's server, as far as the flags choose no other."""
    return choose_launcher(make_options(_built_on(result, server_flags), server_flags, {"name": result.model}))


def _built_on(result: BuildResult, server_flags: Mapping[str, object]) -> dict[str, object]:
    assert result.options and result.server_info  # noqa: PT018
    server = result.server_info
    if server_flags.keys() & {"server", "image", "triton_dir"}:
        return {"device": server.device}
    gpus = None if "device" in server_flags else result.options.gpus
    return {
        "server": server.kind,
        "device": server.device,
        "image": server.image,
        "triton_dir": server.home,
        "gpus": gpus,
    }
