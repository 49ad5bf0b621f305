"""Serve every model in a repository until stopped, in explicit model-control mode."""

import argparse
import contextlib
import json
import logging

from repo_builder.cli import api as api_command
from repo_builder.cli import parsing
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.errors import UnavailableError
from repo_builder.front.settings import DEFAULT_BODY_BYTES, FrontSettings, is_loopback

log = logging.getLogger(__name__)


def add_flags(parser: Parser) -> None:
    parser.add_argument("repository", metavar="REPO", nargs="?", default="model_repository", help=parsing.DEFAULT)
    parser.add_argument("--http-port", metavar="P", type=int, default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--grpc-port", metavar="P", type=int, default=8001, help="0 takes a free one (default: 8001)")
    parser.add_argument("--metrics-port", metavar="P", type=int, help="also serve Prometheus metrics")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--api-port", metavar="P", type=int, help="also serve the OpenAI API; 0 takes a free port")
    parser.add_argument("--api-host", metavar="HOST", help="the API's own address (default: that of --host)")
    api_command.add_guard_flags(parser)
    parsing.add_server_flags(parser)


def _front_settings(parser: Parser, arguments: argparse.Namespace) -> FrontSettings | None:
    if arguments.api_port is None:
        if arguments.api_host or arguments.behind_gateway or arguments.max_body_bytes != DEFAULT_BODY_BYTES:
            parser.error("--api-host, --behind-gateway and --max-body-bytes need --api-port")
        return None
    host = arguments.api_host or arguments.host
    settings = FrontSettings(host, arguments.api_port, arguments.behind_gateway, arguments.max_body_bytes)
    if settings.key and not is_loopback(arguments.host):
        log.warning("Triton's own ports on %s ask for no key. To open only the API, use --api-host.", arguments.host)
    return settings


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments = parser.parse_args(words)
    front_settings = _front_settings(parser, arguments)
    not_tritons = ("json", "verbose", "api_port", "api_host", "behind_gateway", "max_body_bytes")
    settings = {name: value for name, value in vars(arguments).items() if name not in not_tritons}

    from repo_builder import api
    from repo_builder.commands import front
    from repo_builder.report.words import checked_by
    from repo_builder.triton.access import Access

    with contextlib.ExitStack() as stack:
        if front_settings:
            start_front = stack.enter_context(front.prepared(front_settings, "--api-port"))
        server = stack.enter_context(api.serve(**settings))
        models = sorted(name for name, fault in server.client.states().items() if not fault)
        output.say(f"Serving {', '.join(models) or 'no models'} on {checked_by(server.info)}.")
        if front_settings:
            output["api_url"] = stack.enter_context(start_front(server.grpc_url, Access())).url
            output.say(api_command.line_about(output["api_url"], front_settings))
        output.say(f"  gRPC  {server.grpc_url}\n  HTTP  {server.http_url}\n  log   {server.log}\nCtrl-C stops it.")
        if output.as_json:  # now, while the addresses are of use
            output.update(grpc_url=server.grpc_url, http_url=server.http_url, models=models)
            output.update(server=server.info.kind, server_version=server.info.version)
            print(json.dumps(output), flush=True)
            output.printed = True
        server.process.wait()
        raise UnavailableError(f"{server.death()}. Its log is {server.log}.")
