"""The sockets that API processes accept clients on."""

import importlib.util
import ipaddress
import os
import socket
import ssl

from enginesmith.core.keys import ORIGINS_OF_ANY_SITE
from enginesmith.core.targets import Host
from enginesmith.system.resources import core_count
from enginesmith.system.settings import Settings, SettingsError

_BACKLOG = 4096
_MAX_DEFAULT_WORKERS = 8


def count_api_processes(settings: Settings, host: Host) -> int:
    """Decides how many API processes to start.

    A GPU needs several to feed it. On a CPU, the engines need most of the cores.
    """
    cores_each = 2 if host.running("tensorrt") else 4
    return settings.workers or max(1, min(core_count() // cores_each, _MAX_DEFAULT_WORKERS))


def resolve_address(settings: Settings) -> tuple[socket.AddressFamily, tuple[str, int]]:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"The host '{settings.host}' is not an address: {error}") from None
    family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4 first.
    has_keys = settings.admin_keys or settings.infer_keys
    if not (ipaddress.ip_address(address[0]).is_loopback or has_keys or settings.no_auth):
        raise SettingsError(
            f"Refusing to serve on {settings.host} with no key: anyone who can reach it could "
            "upload and run models. Set ENGINESMITH_ADMIN_KEYS, or pass --no-auth."
        )
    return family, (str(address[0]), settings.port)


def check_certificate(settings: Settings) -> None:
    """Refuses TLS files that would end every API process as it starts."""
    certificate, key = settings.ssl_certfile, settings.ssl_keyfile
    if key and not certificate:
        raise SettingsError("--ssl-keyfile needs --ssl-certfile, or the service would have no TLS.")
    if not certificate:
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise SettingsError(
            f"Cannot serve TLS with {certificate} and the key in {key or 'that file'}: "
            f"{error.strerror}. Give a PEM certificate and its own key, with no passphrase."
        ) from None


def require_keys_for_any_origin(settings: Settings, has_named_keys: bool) -> None:
    """Refuses to let every site's pages call a service that has no key."""
    wide = {origin.lower().rstrip("/") for origin in settings.cors_origins} & ORIGINS_OF_ANY_SITE
    if wide and not (has_named_keys or settings.admin_keys or settings.infer_keys):
        raise SettingsError(
            f"Refusing '{min(wide)}' in ENGINESMITH_CORS_ORIGINS with no key: any site that you "
            "visit could run and delete models, or make the only admin key. List the origins, or "
            "set ENGINESMITH_ADMIN_KEYS."
        )


def open_listeners(settings: Settings, count: int) -> list[socket.socket]:
    """Opens a socket for each API process, as the kernel then spreads connections.

    On a shared one, a few would take all.
    """
    family, address = resolve_address(settings)
    try:
        # Alone first: with SO_REUSEPORT, a second service would silently share the port.
        with socket.create_server(address, family=family) as sole:
            address = (address[0], sole.getsockname()[1])
        return [
            socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=True)
            for _ in range(count)
        ]
    except OSError as error:
        problem = os.strerror(error.errno or 0)
        message = (
            f"Cannot listen on {settings.host}:{settings.port}: {problem}. Try another --port."
        )
        raise SettingsError(message) from None


def reserve_grpc_port(settings: Settings) -> socket.socket | None:
    """Binds the gRPC port without listening, as each API process opens its own listener there."""
    if settings.grpc_port is None:
        return None
    if not all(map(importlib.util.find_spec, ("grpc", "grpc_health", "tritonclient"))):
        raise SettingsError("gRPC needs the extra 'grpc': pip install 'enginesmith[grpc]'")
    family, (host, _) = resolve_address(settings)
    try:
        with socket.create_server((host, settings.grpc_port), family=family) as sole:
            port = sole.getsockname()[1]
        reserved = socket.socket(family)
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            reserved.setsockopt(socket.SOL_SOCKET, option, 1)
        reserved.bind((host, port))
    except OSError as error:
        problem = f"Cannot listen on {host}:{settings.grpc_port}: {os.strerror(error.errno or 0)}."
        raise SettingsError(f"{problem} Try another --grpc-port.") from None
    return reserved


def address_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
