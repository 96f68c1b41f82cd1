"""Where files come from: a folder or a zip. A source is small and picklable, so it can travel to a worker."""

import bz2
import hashlib
import hmac
import lzma
import os
import re
import stat
import struct
import unicodedata
import zipfile
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from Cryptodome.Cipher import AES
from Cryptodome.Util import Counter
from isal import isal_zlib

from qlab._base.compiled import compiled

PASSWORD_VARIABLE = "QLAB_ZIP_PASSWORD"
PE, PNG = b"MZ", b"\x89PNG"
_ARCHIVES = {b"PK\x03\x04": "zip", b"PK\x05\x06": "zip", b"7z\xbc\xaf": "7z", b"Rar!": "RAR"}
_PASSWORD_PROBES, _WRONG_PASSWORD = 9, "the password is wrong"
_ENCRYPTED, _STREAMED, _UTF8 = 0x1, 0x8, 0x800  # bits of a zip member's flags
_AES_METHOD, _AES_FIELD = 99, b"\x01\x99\x07\x00"
# CRC-32's byte table, recovered from zlib by undoing its inversions.
_CRC_TABLE = np.array([isal_zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)])


class Skip(Exception):
    """One file cannot be used, for a reason and with a detail. The run goes on."""


class Entry(NamedTuple):
    name: str  # relative, with forward slashes
    handle: Any  # whatever the source needs to find the file again


class Source(Protocol):
    cost: ClassVar[int]  # roughly the work for each byte, where a plain file's is 1

    @property
    def path(self) -> Path | None: ...

    def entries(self) -> list[Entry]:
        """Every file, in a stable order, without opening any."""

    def describe(self, handle: Any) -> tuple[int, str]:
        """The size, and a stamp that names this file and changes when its content may have."""

    def load(self, handle: Any, size: int, signature: bytes = b"") -> bytes:
        """The content. A file without the `signature` may be refused before it is read in full."""


def printable(name: str) -> str:
    """A name that tables can hold, even if it is not valid Unicode, with accents spelled in one way."""
    return (
        name
        if name.isascii()
        else unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
    )


def require_signature(start: bytes, signature: bytes) -> None:
    if not start.startswith(signature):
        kind = _ARCHIVES.get(start[:4])
        detail = (
            f"a {kind} archive, which has to be read by itself"
            if kind
            else f"no {signature[-3:].decode()} signature"
        )
        raise Skip("not a PE file" if signature == PE else "not a PNG picture", detail)


def unreadable(error: Exception) -> Skip:
    # An OSError's full text holds the absolute path, which does not belong in a report.
    return Skip("unreadable", getattr(error, "strerror", None) or str(error) or type(error).__name__)


def file_kind(path: Path) -> str | None:
    """By its bytes: "PE", "zip", "split zip", "7z", "RAR", or None for anything else."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(max(0, path.stat().st_size - 2**16))
        end_record = file.read().rpartition(b"PK\x05\x06")
    # Only a split zip's first part starts like a zip. Its last part gives the number of its "disk".
    is_last_part = (
        path.suffix.lower() == ".zip" and end_record[1] and end_record[2][:2] not in (b"\0\0", b"\xff\xff")
    )
    if is_last_part or re.search(r"\.(z\d\d+|zip\.\d{3})$", path.name, re.IGNORECASE):
        return "split zip"
    return "PE" if start.startswith(PE) else _ARCHIVES.get(start)


def _change_stamp(status: os.stat_result) -> str:
    # ctime also moves when a tool rewrites a file and restores its modification time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@dataclass(frozen=True)
class Folder:
    """All files under `path`, or `only` those relative paths."""

    path: Path
    only: Sequence[str] | None = None
    cost: ClassVar[int] = 1

    def entries(self) -> list[Entry]:
        names = self._walk() if self.only is None else self.only
        return [Entry(printable(name), name) for name in sorted(names)]

    def _walk(self) -> list[str]:
        """A folder that cannot be entered is listed like a file, so that `describe` reports it."""
        names: list[str] = []
        prefixes, followed = deque([""]), set[Path]()
        while prefixes:
            prefix = prefixes.popleft()
            folders = []
            try:
                with os.scandir(f"{self.path}/{prefix}") as listing:
                    for child in listing:
                        if child.is_symlink() or child.is_dir():
                            folders.append(child)
                        else:
                            names.append(prefix + child.name)
            except OSError:
                if not prefix:
                    raise
                names.append(prefix[:-1])
            for child in sorted(folders, key=lambda child: child.name):
                if not child.is_symlink() or _leads_to_new_files(Path(child.path), followed):
                    prefixes.append(f"{prefix}{child.name}/")
                else:
                    names.append(prefix + child.name)
        return names

    def describe(self, handle: str) -> tuple[int, str]:
        try:
            status = os.stat(f"{self.path}/{handle}")  # noqa: PTH116 (a Path costs more than the call)
        except OSError as error:
            raise unreadable(error) from None
        if stat.S_ISDIR(status.st_mode):
            raise Skip("unreadable", "a folder that is closed to you, or a link that leads back")
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device could wait for ever
            raise Skip("unreadable", "not a regular file")
        return status.st_size, f"{handle!a} {_change_stamp(status)}"

    def load(self, handle: str, size: int, signature: bytes = b"") -> bytes:
        try:
            with open(f"{self.path}/{handle}", "rb", buffering=0) as file:  # noqa: PTH123
                if size > 2**20:
                    require_signature(file.read(4), signature)
                    file.seek(0)
                data = file.read(size + 1)
                if len(data) < size:  # network file systems may answer in pieces
                    data += file.readall()
        except OSError as error:
            raise unreadable(error) from None
        if len(data) != size:
            raise Skip("unreadable", "it changed while it was being read")
        return data


def _leads_to_new_files(link: Path, followed: set[Path]) -> bool:
    """Whether to enter `link`. Each target is entered once, and never one above the link."""
    if not os.path.isdir(link):  # noqa: PTH112 (Path.is_dir raises on a target that is closed to us)
        return False
    target = link.resolve()
    if target in followed or link.parent.resolve().is_relative_to(target):
        return False
    followed.add(target)
    return True


@dataclass(frozen=True)
class Archive:
    """A zip, whose members are decrypted and expanded in memory and never written to disk.

    `zipfile` reads the directory. It cannot read AES, its ZipCrypto is a Python loop that would take most
    of a day on the paper's corpus, and it expands bzip2 and LZMA without a bound, so members are read here.
    """

    path: Path
    password: bytes = field(repr=False)
    stamp: str
    cost: ClassVar[int] = 4

    @classmethod
    def at(cls, path: Path, password: str | bytes | None) -> "Archive":
        return cls(
            path, os.fsencode(password or os.environ.get(PASSWORD_VARIABLE, "")), _change_stamp(path.stat())
        )

    def members(self) -> list[Entry]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                entries = [Entry(_member_name(member), member) for member in archive.infolist()]
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise ValueError(f"{self.path.name} is a damaged or incomplete zip: {error}") from None
        return sorted(
            (entry for entry in entries if not entry.name.endswith("/")), key=lambda entry: entry.name
        )

    def entries(self) -> list[Entry]:
        """The password is tried on several members, since ZipCrypto accepts one wrong password in 256."""
        entries, refused = self.members(), 0
        encrypted = [member for _, member in entries if member.flag_bits & _ENCRYPTED][:_PASSWORD_PROBES]
        for member in encrypted:
            try:
                self.load(member, 0)
            except Skip as skip:  # other faults concern one member, and are reported when it is read
                refused += skip.args[1] == _WRONG_PASSWORD
        if 2 * refused > len(encrypted):
            problem = "The password for {} is wrong." if self.password else "{} needs a password."
            how = f"Set the environment variable {PASSWORD_VARIABLE}, or pass password= to read_pe."
            raise ValueError(f"{problem.format(self.path.name)} {how}")
        return entries

    def describe(self, handle: zipfile.ZipInfo) -> tuple[int, str]:
        return handle.file_size, f"{handle.header_offset} {self.stamp}"

    def load(self, handle: zipfile.ZipInfo, size: int, signature: bytes = b"") -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(handle.header_offset + 26)  # to the lengths of its name and its extra field
                file.seek(sum(struct.unpack("<2H", file.read(4))), os.SEEK_CUR)
                packed = file.read(min(handle.compress_size, 2 * size + 2**12))
            method, has_crc = handle.compress_type, True
            if method == _AES_METHOD:
                version, strength, method = struct.unpack_from(
                    "<H2xBH", handle.extra.partition(_AES_FIELD)[2]
                )
                packed, has_crc = _aes(packed, self.password, strength), version == 1
            elif handle.flag_bits & _ENCRYPTED:
                packed = _zipcrypto(packed, self.password, handle)
            data = _expand(packed, method, size)
        except Exception as error:  # each decompressor has errors of its own
            raise unreadable(error) from None
        if len(data) != size or (has_crc and isal_zlib.crc32(data) != handle.CRC):
            raise Skip("unreadable", "it does not have the size and checksum that the zip declares")
        return data


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename.replace("\\", "/")  # as some Windows tools separate folders
    if not member.flag_bits & _UTF8:
        with suppress(UnicodeError):  # macOS and many others write UTF-8 without saying so
            name = name.encode("cp437").decode()
    return unicodedata.normalize("NFC", name)


def _expand(packed: bytes, method: int, size: int) -> bytes:
    """At most one byte more than `size`, whatever the member holds."""
    if method == zipfile.ZIP_STORED:
        return packed
    if method == zipfile.ZIP_DEFLATED:  # over twice as quick as zlib
        return isal_zlib.decompressobj(-isal_zlib.MAX_WBITS).decompress(packed, size + 1)
    if method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(packed, size + 1)
    if method == zipfile.ZIP_LZMA:  # with its header rewritten as that of an .lzma file
        alone = packed[4:9] + struct.pack("<q", -1) + packed[9:]
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE, 2**31).decompress(alone, size)
    raise ValueError(f"unsupported compression type {method}; zip it again with Deflate")


def _aes(packed: bytes, password: bytes, strength: int) -> bytes:
    """WinZip's AES: a salt, two bytes that check the password, the data and ten bytes of HMAC."""
    length = 8 + 8 * strength
    salt, secret = length // 2, memoryview(packed)[length // 2 + 2 : -10]
    keys = hashlib.pbkdf2_hmac("sha1", password, packed[:salt], 1000, 2 * length + 2)
    if keys[-2:] != packed[salt : salt + 2]:
        raise ValueError(_WRONG_PASSWORD)
    if hmac.digest(keys[length:-2], secret, "sha1")[:10] != packed[-10:]:
        raise ValueError("its authentication code is wrong")
    return AES.new(keys[:length], AES.MODE_CTR, counter=Counter.new(128, little_endian=True)).decrypt(secret)


def _zipcrypto(packed: bytes, password: bytes, member: zipfile.ZipInfo) -> bytes:
    """PKWARE's traditional cipher (APPNOTE, section 6.1). The twelfth byte checks the password."""
    stream = np.frombuffer(password + packed, np.uint8).copy()
    _decipher(stream, len(password), _CRC_TABLE)
    hour, minute = member.date_time[3:5]
    if stream[len(password) + 11] != (
        hour << 3 | minute >> 3 if member.flag_bits & _STREAMED else member.CRC >> 24
    ):
        raise ValueError(_WRONG_PASSWORD)
    return stream[len(password) + 12 :].tobytes()


@compiled()
def _decipher(stream: np.ndarray, password_length: int, table: np.ndarray) -> None:
    key0, key1, key2 = 0x12345678, 0x23456789, 0x34567890
    for position in range(len(stream)):
        mixed = (key2 | 2) & 0xFFFF
        mask = ((mixed * (mixed ^ 1)) >> 8) & 0xFF if position >= password_length else 0
        stream[position] = byte = stream[position] ^ mask
        key0 = (key0 >> 8) ^ table[(key0 ^ byte) & 0xFF]
        key1 = ((key1 + (key0 & 0xFF)) * 134775813 + 1) & 0xFFFFFFFF
        key2 = (key2 >> 8) ^ table[(key2 ^ (key1 >> 24)) & 0xFF]
