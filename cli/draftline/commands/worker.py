"""`draftline worker` lends this machine's devices to a draftline on another."""

from ipaddress import ip_address
from typing import Annotated

from draftline.commands.options import option, with_options
from draftline.errors import InputError, brief
from draftline.settings.addresses import DEFAULT_PORT, address_text


@with_options(["threads", "kernels", "verbose"], profiles=False)
def worker(
    _profile: None,
    flags: dict[str, object],
    host: Annotated[
        str, option("--host ADDRESS", "Where to listen. Only this machine can reach the default.")
    ] = "127.0.0.1",
    port: Annotated[int, option("--port N", "0 takes any free one.", min=0, max=65535)] = DEFAULT_PORT,
    lent: Annotated[
        float | None,
        option("--memory GB", "The most memory to lend, of each device. Default: all that is free."),
    ] = None,
    cache: Annotated[
        bool,
        option("--cache", "Keep the weights that arrive on disk, so that they are sent only once."),
    ] = False,
) -> None:
    """Lend this machine's GPUs, or else its CPU, to another that runs draftline with --rpc.

    The protocol has no security: whoever can connect can run code here. Reach it through an SSH tunnel.

    \b
    draftline worker
    draftline worker --port 50053 --memory 12 --cache
    """
    from draftline.backend.rpc.pool import Options, Pool
    from draftline.backend.rpc.worker import Worker, listen
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.placement import memory
    from draftline.settings.resolve import check_flags
    from draftline.settings.schema import Settings
    from draftline.storage import folders
    from draftline.text.sizes import size

    settings, reporter = Settings(**check_flags(flags)), TerminalReporter()
    if lent is not None and not 0 < lent < 10**6:
        raise InputError(f"--memory must be a number of gigabytes above 0, such as 12, not {lent:g}.")
    folder = folders.cache("worker") if cache else None
    try:
        if folder:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder} cannot be made ({brief(error)}): leave out --cache.") from None

    with listen(host.strip("[]"), port) as listener:
        pool = Pool(Options(settings.threads, settings.kernels, folder, settings.verbose, TerminalReporter))
        lender = Worker(pool, None if lent is None else round(lent * 1e9), memory.available, reporter)
        address, port = listener.getsockname()[:2]
        who = "any user of this machine" if ip_address(address).is_loopback else "anyone who can reach it"
        reporter.note(
            f"This protocol has no security, so {who} can run code as you: "
            "keep it on loopback, and connect through an SSH tunnel."
        )
        devices = (
            f"{one.label}, with {size(lender.free(at, one.free))} free" for at, one in enumerate(pool.devices)
        )
        print(f"Listening on {address_text(address, port)}, and lending {', '.join(devices)}.", flush=True)
        lender.serve(listener)
