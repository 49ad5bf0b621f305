"""Serve every model in a repository until stopped, in explicit model-control mode."""

import json

from repo_builder.cli import parsing
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.errors import UnavailableError


def add_flags(parser: Parser) -> None:
    parser.add_argument("repository", metavar="REPO", nargs="?", default="model_repository", help=parsing.DEFAULT)
    parser.add_argument("--http-port", metavar="P", type=int, default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--grpc-port", metavar="P", type=int, default=8001, help="0 takes a free one (default: 8001)")
    parser.add_argument("--metrics-port", metavar="P", type=int, help="also serve Prometheus metrics")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parsing.add_server_flags(parser)


def run(parser: Parser, words: list[str], output: Output) -> None:
    settings = vars(parser.parse_args(words))
    del settings["json"], settings["verbose"]

    from repo_builder import api
    from repo_builder.report.words import checked_by

    with api.serve(**settings) as server:
        models = sorted(server.client.states())
        output.say(f"Serving {', '.join(models) or 'no models'} on {checked_by(server.info)}.")
        output.say(f"  gRPC  {server.grpc_url}\n  HTTP  {server.http_url}\n  log   {server.log}\nCtrl-C stops it.")
        if output.as_json:  # now, while the addresses are of use
            output.update(grpc_url=server.grpc_url, http_url=server.http_url, models=models)
            output.update(server=server.info.kind, server_version=server.info.version)
            print(json.dumps(output), flush=True)
            output.printed = True
        server.process.wait()
        raise UnavailableError(f"{server.death()}. Its log is {server.log}.")
