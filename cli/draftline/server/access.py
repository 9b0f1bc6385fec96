"""Decides who may use the server, by API key, host name and origin.

A web page can make its reader's browser send requests to 127.0.0.1. Such a request has the page's `Origin`,
or after DNS rebinding the page's name as its `Host`, so both headers are checked.
"""

import hmac
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from draftline.errors import InputError
from draftline.server.problems import RefusedError

_HOST = re.compile(r"\[([0-9a-f:.]+)\](?::\d+)?|([\w.-]+)(?::\d+)?")
# No web page can own these names, or come from these schemes, which desktop apps use.
_OF_CONTAINERS = ("host.docker.internal", "host.containers.internal")
_OF_APPS = ("app://", "tauri://", "vscode-webview://", "vscode-file://")


def _address(host: str) -> IPv4Address | IPv6Address | None:
    """Returns the address of a host that needs no DNS."""
    try:
        return ip_address("127.0.0.1" if host.lower() == "localhost" else host)
    except ValueError:
        return None


def _host_in(header: str) -> str | None:
    """Returns the host that a header names, without its port."""
    found = _HOST.fullmatch(header.strip().lower())
    return found and (found[1] or found[2].removesuffix("."))


@dataclass(frozen=True)
class Access:
    keys: tuple[str, ...] = ()
    hosts: frozenset[str] = frozenset()
    """Names that the server goes by. Addresses and localhost need not be listed, as no page can own them."""
    origins: frozenset[str] = frozenset()
    """In both, `*` allows any."""

    def check_source(self, headers: Mapping[str, str]) -> None:
        host = _host_in(given := headers.get("host", "localhost"))
        if not host or ({"*", host}.isdisjoint({*self.hosts, *_OF_CONTAINERS}) and not _address(host)):
            raise RefusedError(
                403,
                f"This server does not go by {given[:100]!a} in the Host header: start it with --allow-host.",
            )
        origin = headers.get("origin", "").lower()
        if "origin" in headers and {"*", origin}.isdisjoint(self.origins) and not origin.startswith(_OF_APPS):
            raise RefusedError(
                403, f"The Origin {origin[:100]!a} is not allowed: start the server with --allow-origin."
            )

    def check_key(self, headers: Mapping[str, str]) -> str:
        """Returns the request's owner: its key if there are several, and otherwise the default owner.

        A key's place in the list would not do, as the prompt cache on disk outlasts a change to that list.
        """
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else ""]
        for one in offered:
            for key in self.keys:
                if hmac.compare_digest(one.encode("latin-1"), key.encode()):
                    return key if len(set(self.keys)) > 1 else ""
        if self.keys:
            raise RefusedError(
                401,
                "The API key is missing or wrong: send the one that the server has.",
                code="invalid_api_key",
            )
        return ""


def checked_access(
    host: str, keys: Sequence[str], hosts: Sequence[str], origins: Sequence[str], *, no_key: bool
) -> Access:
    """Returns the rules of access that the options of `serve` ask for. `host` is where it listens."""
    if keys and no_key:
        raise InputError("--api-key and --no-api-key contradict each other: drop one of the two.")
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise InputError(
            "An API key is empty, or has a character that no header can carry: use letters and digits."
        )
    if not (keys or no_key or ((address := _address(host)) and address.is_loopback)):
        raise InputError(
            f"Other machines could use a server on {host or 'every address'}: add --api-key, or else "
            "--no-api-key to allow that."
        )
    names = {name if name == "*" else _host_in(name) for name in hosts}
    if None in names:
        raise InputError("--allow-host takes a name such as box.local, with no http://: correct it.")
    pages = frozenset(origin.lower().rstrip("/") for origin in origins)
    if not all(re.fullmatch(r"\*|null|[\w+.-]+://[^/\s]+", page) for page in pages):
        raise InputError(
            "--allow-origin takes an address such as http://localhost:3000, with no path: correct it."
        )
    return Access(tuple(keys), frozenset(filter(None, [*names, host.lower()])), pages)
