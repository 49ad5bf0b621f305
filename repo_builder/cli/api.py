"""Serve the OpenAI API, and rerank, in front of any running Triton until stopped.

With a key in BUILD_REPO_API_KEY, every request must have that key."""

import json

from repo_builder.cli import parsing, release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.errors import BuildError
from repo_builder.front.settings import DEFAULT_BODY_BYTES, DEFAULT_PORT, KEY_VARIABLE, FrontSettings


def add_flags(parser: Parser) -> None:
    text = "0 takes a free one (default: %(default)s)"
    parser.add_argument("--port", metavar="P", type=int, default=DEFAULT_PORT, help=text)
    parser.add_argument("--host", default="127.0.0.1", help=f"the address to listen on {parsing.DEFAULT}")
    add_guard_flags(parser)
    release_flags.add_connection(parser, required=True)


def add_guard_flags(parser: Parser) -> None:
    text = f"a gateway checks the API's clients, so it may listen on any address with no {KEY_VARIABLE}"
    parser.add_argument("--behind-gateway", action="store_true", help=text)
    text = f"the most in a request to the API {parsing.DEFAULT}"
    parser.add_argument("--max-body-bytes", metavar="N", type=int, default=DEFAULT_BODY_BYTES, help=text)


def line_about(url: str, settings: FrontSettings) -> str:
    return f"  API   {url}" + (f", with the key in {KEY_VARIABLE}" if settings.key else "")


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments = release_flags.parse_words(parser, words)
    settings = FrontSettings(arguments.host, arguments.port, arguments.behind_gateway, arguments.max_body_bytes)

    from repo_builder.commands import front
    from repo_builder.triton.access import Access, parse_headers

    headers = parse_headers(arguments.header or ())
    access = Access(arguments.tls, arguments.ca_cert, arguments.client_cert, arguments.client_key, headers)
    address = front.grpc_address(arguments.url, access)
    with front.prepared(settings, "--port") as start, start(address, access) as running:
        output.say(f"Serving the models of {arguments.url}.", line_about(running.url, settings), "Ctrl-C stops it.")
        if output.as_json:  # now, while the address is of use
            output.update(api_url=running.url, url=arguments.url)
            print(json.dumps(output), flush=True)
            output.printed = True
        running.thread.join()
        raise BuildError("the API has stopped by itself. Start it again.")
