"""Where a job's shared state is kept: in this process for one node, in Redis or Valkey for several."""

import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec

from hyperpar.errors import InvalidValueError, PlatformError
from hyperpar.restart.supervisor.job import Job

LOOPBACK = "127.0.0.1"
_TIMEOUT_SECONDS = 1.0
_EXPIRY_SECONDS = 86400
_RENEWAL_BEATS = 1000

Change = Callable[[Job], None]


class Unreachable(Exception):
    pass


class LocalStore:
    def __init__(self) -> None:
        self._job = Job()

    def beat(self, node: str) -> dict[str, int]:
        """Counts this node's heartbeat, and returns every node's count."""
        return {node: 0}

    def forget(self, nodes: Iterable[str]) -> None:
        pass

    def update(self, change: Change) -> Job:
        change(self._job)
        return self._job

    def own_address(self) -> str:
        return LOOPBACK


class RedisStore(LocalStore):
    """Nothing that matters expires during an outage, and a server that comes back empty is refilled."""

    def __init__(self, url: str, job_id: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise PlatformError("--rendezvous needs the Redis client; install hyperpar[redis]") from None

        self._errors, self._known = redis.exceptions, msgspec.json.encode(Job())
        try:
            self._url = urlsplit(url := url.replace("valkey", "redis", 1) if url.startswith("valkey") else url)
            timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _TIMEOUT_SECONDS)
            self._client: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **timeouts)
            self.place = f"{self._url.hostname}:{self._url.port or 6379}"
        except ValueError:
            raise InvalidValueError(
                "--rendezvous takes redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss://"
            ) from None
        self._job_key, self._beats_key = f"hyperpar:{{{job_id}}}:job", f"hyperpar:{{{job_id}}}:beats"

    def beat(self, node: str) -> dict[str, int]:
        with self._reaching():
            count, beats = self._client.pipeline().hincrby(self._beats_key, node).hgetall(self._beats_key).execute()
            if count % _RENEWAL_BEATS == 1:
                self._client.pipeline().expire(self._beats_key, _EXPIRY_SECONDS).expire(
                    self._job_key, _EXPIRY_SECONDS
                ).execute()
        return {name.decode(): int(count) for name, count in beats.items()}

    def forget(self, nodes: Iterable[str]) -> None:
        with self._reaching():
            for node in nodes:
                self._client.hdel(self._beats_key, node)

    def read(self) -> Job | None:
        with self._reaching():
            data = self._client.get(self._job_key)
        return data and msgspec.json.decode(data, type=Job)

    def update(self, change: Change) -> Job:
        def transact(pipeline: Any) -> Job:
            stored = pipeline.get(self._job_key)
            copies = (msgspec.json.decode(data, type=Job) for data in (stored, self._known) if data)
            job = max(copies, key=lambda job: (job.generation, job.version))
            change(job)
            pipeline.multi()
            if msgspec.json.encode(job) != stored:
                job.version += 1
                pipeline.set(self._job_key, msgspec.json.encode(job), ex=_EXPIRY_SECONDS)
            return job

        with self._reaching():
            job: Job = self._client.transaction(transact, self._job_key, value_from_callable=True)
        self._known = msgspec.json.encode(job)
        return job

    def own_address(self) -> str:
        """The one from which this machine reaches the server. Nothing is sent."""
        try:
            family, kind, _, _, server = socket.getaddrinfo(self._url.hostname or LOOPBACK, 1, type=socket.SOCK_DGRAM)[
                0
            ]
            with socket.socket(family, kind) as probe:
                probe.connect(server)
                address = str(probe.getsockname()[0])
                return LOOPBACK if address == "::1" else address
        except OSError as error:
            raise PlatformError(f"there is no route to Redis at {self.place} ({error}); check --rendezvous") from None

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except self._errors.AuthenticationError as error:
            raise PlatformError(f"Redis at {self.place} refused the credentials in --rendezvous: {error}") from None
        except (self._errors.RedisError, OSError) as error:
            raise Unreachable(f"Redis at {self.place} does not answer: {error}") from None
