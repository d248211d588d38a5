"""Defines the commands that use a trained model."""

import click

from accel_train.cli.chat import chat
from accel_train.cli.common import checkpoint_option, command_with_settings, noting_secrets, print_json
from accel_train.console import printable, say
from accel_train.errors import require_extra
from accel_train.inference.export import export_model
from accel_train.inference.generate import find_generator, generate_outputs


@command_with_settings
@click.argument("run")
@checkpoint_option
@click.option("--prompt", "prompts", multiple=True, help="An input; give it again for more.")
@click.option("--input", "file", metavar="FILE", help="Inputs in any format that training reads.")
@click.option("--json", "as_json", is_flag=True, help='Print {"input", "output"} a line, with any scores or entities.')
def generate(
    run: str, words: tuple[str, ...], checkpoint: str | None, prompts: tuple[str, ...], file: str | None, as_json: bool
) -> None:
    """Run the task on new inputs. RUN may also be a Hub id, with recipe=NAME."""
    results = generate_outputs(noting_secrets(find_generator(run, words, checkpoint)), prompts, file)
    parted = len(results) > 1 and any("\n" in output.text for _, output in results)
    for number, (given, output) in enumerate(results, 1):
        if as_json:
            print_json({"input": given, **output.as_json()})
            continue
        if parted:
            say(f"--- {number} of {len(results)}")
        print(printable(output.text), flush=True)


@command_with_settings
@click.argument("run")
@checkpoint_option
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0, with a key, serves other machines.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free one.")
@click.option("--api-key", envvar="ACCEL_TRAIN_API_KEY", show_envvar=True, help="Clients must then send this key.")
@click.option("--allow-anonymous", is_flag=True, help="Serve other machines with no key.")
@click.option(
    "--max-tokens",
    type=click.IntRange(1),
    help="Most tokens in a prompt, and in an answer.  [default: 4096, or the model's own lengths if they are more]",
)
def serve(
    run: str,
    words: tuple[str, ...],
    checkpoint: str | None,
    host: str,
    port: int,
    api_key: str | None,
    allow_anonymous: bool,
    max_tokens: int | None,
) -> None:
    """Answer OpenAI's API over HTTP, with what `generate` would print."""
    require_extra("serve", "accel-train serve", "fastapi", "uvicorn")
    from accel_train.serving import server

    address = server.checked_address(host, api_key, allow_anonymous=allow_anonymous)
    server.serve(noting_secrets(find_generator(run, words, checkpoint)), address, port, api_key, max_tokens)


@command_with_settings
@click.argument("run")
@click.argument("dest")
@checkpoint_option
@click.option("--public", is_flag=True, help="Make the Hub repository public, or a folder fit to be published.")
@click.option("--dtype", type=click.Choice(["fp32", "bf16"]), help="Write the weights in this type; bf16 halves them.")
def export(
    run: str, dest: str, words: tuple[str, ...], checkpoint: str | None, public: bool, dtype: str | None
) -> None:
    """Write a model with its card to DEST: a new folder, s3://bucket/prefix or hf://user/name."""
    print(printable(export_model(run, dest, words, checkpoint, public=public, dtype=dtype)))


COMMANDS = [generate, chat, serve, export]
