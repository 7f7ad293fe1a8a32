"""S3 and the stores that speak its protocol, through s3fs's client but none of its caches."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import Any

from fsspec.asyn import sync

from hyperpar.errors import HyperparError, InvalidValueError, NotFoundError
from hyperpar.storage.base import RangeReader, Write
from hyperpar.storage.remote import RemoteFile, RemoteStorage, check_length
from hyperpar.storage.retries import NOT_IMPLEMENTED, http_reply
from hyperpar.storage.upload import PartWriter, part_bytes
from hyperpar.storage.urls import has_user, hide_secrets

_WRITER_FIELD = "hyperpar-write"
_PRECONDITION_FAILED, _BAD_RANGE = 412, 416
_CHUNK_BYTES = 1 << 20
# The driver's time-outs do not cover a server that stops taking a request's body.
_DEADLINE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 120, 100_000


class S3Storage(RemoteStorage):
    def __init__(self, url: str) -> None:
        self._bucket, _, key = url.partition("://")[2].partition("/")
        if not self._bucket or has_user(url):
            raise InvalidValueError(
                f"expected s3://bucket/directory, found {hide_secrets(url)}; "
                "give credentials in the AWS variables or files, or in fsspec's configuration"
            )
        super().__init__(url)
        self._prefix = "".join(f"{step}/" for step in key.split("/") if step)

    def kind(self) -> str | None:
        with suppress(NotFoundError):
            return self._kind_in_bucket()
        return None

    def names(self) -> list[str]:
        keys: set[str] = set()
        position: dict[str, str] = {}
        with suppress(NotFoundError):
            while True:
                page = self._list(**position)
                keys.update(entry["Key"] for entry in page.get("Contents", ()))
                keys.update(entry["Prefix"] for entry in page.get("CommonPrefixes", ()))
                if not page.get("IsTruncated"):
                    return sorted({key[len(self._prefix) :].rstrip("/") for key in keys} - {""})
                position = {"ContinuationToken": page["NextContinuationToken"]}
        return []

    def open(self, name: str) -> RangeReader:
        opened = self.request("open", name, lambda: self._call("head_object", name))
        size, version = opened["ContentLength"], opened.get("ETag")

        def fetch(offset: int, buffer: memoryview) -> bool:
            span = f"{offset}-{offset + len(buffer) - 1}"
            try:
                reply = self._call("get_object", name, Range=f"bytes={span}", **{"IfMatch": version} if version else {})
            except OSError as error:
                if http_reply(error)[0] in (_PRECONDITION_FAILED, _BAD_RANGE):
                    return False
                raise
            # A store may ignore the condition or the range.
            sent = reply.get("ContentRange") or f"bytes 0-{reply['ContentLength'] - 1}/{reply['ContentLength']}"
            same = reply.get("ETag") == version and sent.endswith(f"/{size}")
            usable = same and sent == f"bytes {span}/{size}"
            sync(self._driver.loop, _receive, reply["Body"], buffer if usable else None, timeout=_deadline(len(buffer)))
            if same and not usable:
                raise OSError(f"asked for bytes {span}, the store sent {sent}")
            return same

        return RemoteFile(self, name, size, fetch)

    def make(self) -> None:
        """Directories are implied by their files, and buckets are never created."""
        if self._kind_in_bucket() == "file":
            raise self._not_a_directory()

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[Write]:
        if size <= part_bytes(size):
            with BytesIO() as buffer:
                yield buffer.write
                self._put(name, buffer.getvalue(), exclusive=True)
            return
        mark = self._new_mark()
        upload = self.request("write", name, lambda: self._call("create_multipart_upload", name, Metadata=mark))

        def send(number: int, data: bytes) -> dict[str, Any]:
            part = {"UploadId": upload["UploadId"], "PartNumber": number, "Body": data}
            reply = self.request("write", name, lambda: self._call("upload_part", name, **part))
            self.traffic.add(0, bytes_written=len(data))
            declared = f"Checksum{upload.get('ChecksumAlgorithm')}"
            return {"PartNumber": number} | {field: reply[field] for field in ("ETag", declared) if field in reply}

        writer = PartWriter(size, send)
        try:
            yield writer.write
            parts = {"UploadId": upload["UploadId"], "MultipartUpload": {"Parts": writer.finish()}}
            self._finish("complete_multipart_upload", name, mark, parts, exclusive=True)
        except BaseException:
            writer.stop()
            with suppress(HyperparError):
                self.request(
                    "abort", name, lambda: self._call("abort_multipart_upload", name, UploadId=upload["UploadId"])
                )
            raise

    def publish(self, name: str, data: bytes, *, replace: bool = True) -> None:
        if not replace and self.size(name) is not None:  # for the stores that have no conditional writes
            raise self._failure("write", name, FileExistsError())
        self._put(name, data, exclusive=not replace)

    def remove_if_empty(self) -> None:
        """Removes the marker that some stores and consoles keep for a directory."""
        with suppress(HyperparError):
            if self._prefix and not self.names():
                self.delete([""])

    def _put(self, name: str, data: bytes, exclusive: bool) -> None:
        mark = self._new_mark()
        self._finish("put_object", name, mark, {"Body": data, "Metadata": mark}, exclusive)
        self.traffic.add(0, bytes_written=len(data))

    def _finish(self, method: str, name: str, mark: dict[str, str], fields: dict[str, Any], exclusive: bool) -> None:
        """Makes an object appear. Its mark tells an earlier attempt, whose reply was lost, from another writer's."""

        def write() -> None:
            try:
                self._call(method, name, **fields, **{"IfNoneMatch": "*"} if exclusive else {})
            except OSError as error:
                if not exclusive or http_reply(error)[0] != NOT_IMPLEMENTED:
                    raise
                self._call(method, name, **fields)

        def attempt() -> None:
            try:
                write()
            except OSError as error:
                status, code = http_reply(error)
                if status != _PRECONDITION_FAILED and code != "NoSuchUpload":
                    raise
                self.traffic.add(1)
                found = {field.lower(): value for field, value in self._call("head_object", name)["Metadata"].items()}
                if found.get(_WRITER_FIELD) != mark[_WRITER_FIELD]:
                    raise FileExistsError from None

        self.request("write", name, attempt)

    def _new_mark(self) -> dict[str, str]:
        return {**self._driver.s3_additional_kwargs.get("Metadata", {}), _WRITER_FIELD: os.urandom(16).hex()}

    def _kind_in_bucket(self) -> str | None:
        page = self._list(MaxKeys=1)
        if not self._prefix or page.get("Contents") or page.get("CommonPrefixes"):
            return "directory"
        with suppress(NotFoundError):
            found = self.request("look at", "", lambda: self._call("head_object", None, Key=self._prefix[:-1]))
            return "directory" if "directory" in found.get("ContentType", "") else "file"
        return None

    def _list(self, **fields: Any) -> Any:
        fields |= {"Prefix": self._prefix, "Delimiter": "/"}
        return self.request("list", "", lambda: self._call("list_objects_v2", None, **fields))

    def _remove(self, name: str) -> object:
        return self._call("delete_object", name)

    def _call(self, method: str, name: str | None, **fields: Any) -> Any:
        if name is not None:
            fields["Key"] = self._prefix + name
        return self._driver.call_s3(
            method, Bucket=self._bucket, timeout=_deadline(len(fields.get("Body", b""))), **fields
        )


def _deadline(nbytes: int) -> float:
    return _DEADLINE_SECONDS + nbytes / _SLOWEST_BYTES_PER_SECOND


async def _receive(body: Any, buffer: memoryview | None) -> None:
    """Fills `buffer`, or with none drops the reply."""
    try:
        if buffer is not None:
            received = 0
            while chunk := await body.read(_CHUNK_BYTES):
                buffer[received : received + len(chunk)] = chunk
                received += len(chunk)
            check_length(received, len(buffer))
    finally:
        body.close()
