"""The files in a folder or a zip. A zip's members are decrypted and expanded in memory, never on disk."""

import bz2
import lzma
import os
import re
import stat
import struct
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pyzipper
from pyzipper.zipfile_aes import AESZipDecrypter, AESZipInfo

from qlab._base.compiled import compiled
from qlab.tables.files import is_table

Paths = str | Path | Sequence[str | Path]
PASSWORD_VARIABLE = "QLAB_ZIP_PASSWORD"
LIST_NAME = "samples.csv"
MAX_BYTES = 2**28
PE, PNG = b"MZ", b"\x89PNG"
_ARCHIVES = {b"PK\x03\x04": "zip", b"PK\x05\x06": "zip", b"7z\xbc\xaf": "7z", b"Rar!": "RAR"}
_PASSWORD_PROBES, _WRONG_PASSWORD = 9, "the password is wrong"
_ENCRYPTED, _STREAMED, _UTF8 = 0x1, 0x8, 0x800  # bits of a zip member's flags
# CRC-32's byte table, recovered from zlib by undoing its inversions.
_CRC_TABLE = np.array([zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)])


class Skip(Exception):
    """One file cannot be used, for a reason and with a detail. The run goes on."""


@dataclass(slots=True)
class File:
    """A file that has not been opened. It is small and picklable, so it can travel to a worker."""

    name: str  # relative, with forward slashes
    size: int = 0
    stamp: str = ""  # its key in the cache, which changes whenever its content may have
    # read(signature) gives the content or raises Skip. It may stop early if the signature is not there.
    read: Callable[[bytes], bytes] = field(default=bytes, repr=False)
    label: str = ""
    skipped: tuple[str, ...] = ()  # the reason and the detail

    @property
    def is_list(self) -> bool:
        return self.name.rpartition("/")[2].lower() == LIST_NAME


class Source(NamedTuple):
    name: str
    path: Path | None  # of the folder or zip; None for files that are made in memory
    files: list[File]  # in the order of their names
    encrypted: bool = False


def open_source(given: Paths, password: str | bytes | None = None) -> Source:
    """List a zip, or one or several files or folders. A samples.csv stands for its folder."""
    if not isinstance(given, str | os.PathLike):
        return _chosen_files("chosen files", given)
    path = Path(given).expanduser()
    if given == "" or not path.exists():
        raise FileNotFoundError(f"There is no folder or file at {str(given)!r}.")
    path = (path.parent if path.name.lower() == LIST_NAME else path).resolve()
    name, kind = printable(path.name), _kind(path)
    if kind == "folder":
        return Source(name, path, [disk_file(path, relative) for relative in sorted(_walk(path))])
    if kind == "zip":
        return _open_zip(path, password)
    if kind == "split zip":
        raise ValueError(
            f"{name} is one part of a split zip. Join the parts with `zip -s 0 NAME.zip --out whole.zip`, "
            "or with `cat NAME.zip.* > whole.zip` if they end in .001 and .002, and pass whole.zip."
        )
    if kind in _ARCHIVES.values():
        raise ValueError(
            f"{name} is a {kind} archive, and qlab reads only zips and folders. On a machine that is safe "
            f'for malware, unpack it with `7z x -ocorpus "{name}"` and pass the folder corpus.'
        )
    return _chosen_files(name, [path])


def is_corpus(path: str | Path) -> bool:
    """Tell whether a path holds samples for `load_corpus`, and not a table.

    Parameters
    ----------
    path : str or Path
        The name of a built-in corpus, a folder, an archive or a file.

    Returns
    -------
    bool
        True for "generated", "launchers", a folder, an executable, and an archive that is not just a table.
    """
    if path in ("generated", "launchers"):
        return True
    path = Path(path).expanduser()
    if path.name.lower() == LIST_NAME:
        return (path.parent / "samples").is_dir()
    if path.is_file() and path.suffix.lower() != ".zip" and is_table(path):  # a workbook is a zip inside
        return False
    if (kind := _kind(path)) != "zip":
        return kind is not None
    try:
        return _holds_samples(_open_zip(path, None).files)
    except ValueError:  # read_pe says what is wrong with it
        return True


def _holds_samples(members: list[File]) -> bool:
    """Whether a zip is a corpus, and not a table with the files that came with it."""
    files = [file for file in members if not file.name.startswith("__MACOSX/")]
    others = [file for file in files if not is_table(PurePosixPath(file.name))]
    if len(others) == len(files) or any(map(_is_executable, others)):
        return True
    # Pictures beside a table are its figures, unless folders or a list label them.
    folders = {file.name.rpartition("/")[0] for file in files if _is_picture(file)}
    return len(folders) > 1 or (bool(folders) and any(file.is_list for file in files))


def holds_pictures(files: list[File]) -> bool:
    """Whether the samples are PNG files. Beside any executable, those are only its icons."""
    return any(map(_is_picture, files)) and not any(map(_is_executable, files))


def _is_picture(file: File) -> bool:
    return file.name.lower().endswith(".png")


def _is_executable(file: File) -> bool:
    with suppress(Skip):
        return not _is_picture(file) and 0 < file.size <= MAX_BYTES and file.read(PE).startswith(PE)
    return False


def _kind(path: Path) -> str | None:
    """By its bytes: "folder", "PE", "zip", "split zip", "7z", "RAR", or None for anything else."""
    if not path.is_file():
        return "folder" if path.is_dir() else None
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(max(0, path.stat().st_size - 2**16))
        _, has_end, end_record = file.read().rpartition(b"PK\x05\x06")
    # Only a split zip's first part starts like a zip. Its last part gives the number of its "disk".
    is_last_part = path.suffix.lower() == ".zip" and has_end and end_record[:2] not in (b"\0\0", b"\xff\xff")
    if is_last_part or re.search(r"\.(z\d\d+|zip\.\d{3})$", path.name, re.IGNORECASE):
        return "split zip"
    return "PE" if start.startswith(PE) else _ARCHIVES.get(start)


def printable(name: str) -> str:
    """A name that tables can hold, even if it is not valid Unicode, with accents spelled in one way."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def unreadable(error: Exception) -> Skip:
    # An OSError's full text holds the absolute path, which does not belong in a report.
    return Skip("unreadable", getattr(error, "strerror", None) or str(error) or type(error).__name__)


def _change_stamp(status: os.stat_result) -> str:
    # ctime also moves when a tool rewrites a file and restores its modification time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _chosen_files(name: str, given: Sequence[str | Path]) -> Source:
    paths = {Path(os.path.abspath(Path(path).expanduser())) for path in given}  # noqa: PTH100 (keeps links' names)
    if not paths:
        raise ValueError("The list of files to read is empty.")
    files = {path / name for path in paths for name in (_walk(path) if path.is_dir() else [""])}
    drives = {path.anchor for path in paths}
    if len(drives) > 1:  # Windows' drives have no common folder, so the names stay whole
        root = Path(min(drives))
    else:
        root = Path(os.path.commonpath([path.parent for path in paths]))
        files = {file.relative_to(root) for file in files}
    return Source(name, root, [disk_file(root, file) for file in sorted(map(Path.as_posix, files))])


def _walk(root: Path) -> Iterator[str]:
    """The names of all files under `root`, and of the folders that are not entered.

    A link's target is entered once, and never if it lies above the link.
    """
    closed: list[OSError] = []
    followed = set()
    for folder, subfolders, names in os.walk(root, onerror=closed.append, followlinks=True):
        subfolders.sort()
        for link in filter(Path.is_symlink, [Path(folder, name) for name in subfolders]):
            target = link.resolve()
            if target in followed or link.parent.resolve().is_relative_to(target):
                subfolders.remove(link.name)
                names.append(link.name)
            followed.add(target)
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        yield from (prefix + name for name in names)
    yield from (Path(error.filename).relative_to(root).as_posix() for error in closed)


def disk_file(root: Path, relative: str) -> File:
    name, path = printable(relative), os.path.join(root, relative)  # noqa: PTH118 (as below)
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
    except OSError as error:
        return File(name, skipped=unreadable(error).args)
    if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device could wait for ever
        return File(
            name, skipped=("unreadable", "a closed folder, a link that leads back, a pipe or a device")
        )
    stamp = f"{relative!a} {_change_stamp(status)}"
    return File(name, status.st_size, stamp, partial(_read_file, path, status.st_size))


def _read_file(path: str, size: int, signature: bytes) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            if size > 2**20 and not (start := file.read(4)).startswith(signature):
                return start
            file.seek(0)
            data = file.readall()
    except OSError as error:
        raise unreadable(error) from None
    if len(data) != size:
        raise Skip("unreadable", "it changed while it was being read")
    return data


def _open_zip(path: Path, password: str | bytes | None) -> Source:
    secret = os.fsencode(password or os.environ.get(PASSWORD_VARIABLE, ""))
    stamp = _change_stamp(path.stat())
    try:
        with pyzipper.AESZipFile(path) as archive:
            members = archive.infolist()
    except (pyzipper.BadZipFile, NotImplementedError, ValueError, OSError) as error:
        raise ValueError(f"{path.name} is a damaged or incomplete zip: {error}") from None
    encrypted = [member for member in members if member.flag_bits & _ENCRYPTED]
    _check_password(path, secret, encrypted[:_PASSWORD_PROBES])
    files = []
    for member in members:
        if not (name := _member_name(member)).endswith("/"):
            read = partial(_read_member, path, secret, member, member.file_size)
            files.append(File(name, member.file_size, f"{member.header_offset} {stamp}", read))
    return Source(printable(path.name), path, sorted(files, key=lambda file: file.name), bool(encrypted))


def _check_password(path: Path, password: bytes, encrypted: list[AESZipInfo]) -> None:
    """It is tried on several members, since ZipCrypto accepts one wrong password in 256."""
    refused = 0
    for member in encrypted:
        try:
            _read_member(path, password, member, 0, b"")
        except Skip as skip:  # other faults concern one member, and are reported when it is read
            refused += skip.args[1] == _WRONG_PASSWORD
    if 2 * refused > len(encrypted):
        problem = f"The password for {path.name} is wrong." if password else f"{path.name} needs a password."
        raise ValueError(
            f"{problem} Set the environment variable {PASSWORD_VARIABLE}, or pass password= to read_pe."
        )


def _read_member(path: Path, password: bytes, member: AESZipInfo, size: int, signature: bytes) -> bytes:
    """One member's content, of which at most `size` bytes are expanded.

    The libraries' own readers expand bzip2 and LZMA without a bound. Their ZipCrypto is a Python loop that
    would take most of a day on the paper's corpus.
    """
    try:
        with path.open("rb") as file:
            file.seek(member.header_offset + 26)  # to the lengths of its name and its extra field
            file.seek(sum(struct.unpack("<2H", file.read(4))), os.SEEK_CUR)
            packed = file.read(min(member.compress_size, 2 * size + 2**12))
        if member.wz_aes_version:
            packed = _aes(packed, password, member)
        elif member.flag_bits & _ENCRYPTED:
            packed = _zipcrypto(packed, password, member)
        data = _expand(packed, member.compress_type, size)
    except Exception as error:  # each decompressor has errors of its own
        raise unreadable(error) from None
    has_crc = member.wz_aes_version != 2  # which has an authentication code instead
    if len(data) != size or (has_crc and zlib.crc32(data) != member.CRC):
        raise Skip("unreadable", "it does not have the size and checksum that the zip declares")
    return data


def _member_name(member: AESZipInfo) -> str:
    name = member.filename.replace("\\", "/")  # as some Windows tools separate folders
    if not member.flag_bits & _UTF8:
        with suppress(UnicodeError):  # macOS and many others write UTF-8 without saying so
            name = name.encode("cp437").decode()
    return unicodedata.normalize("NFC", name)


def _expand(packed: bytes, method: int, size: int) -> bytes:
    """At most one byte more than `size`, whatever the member holds."""
    if method == zipfile.ZIP_STORED:
        return packed
    if method == zipfile.ZIP_DEFLATED:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, size + 1)
    if method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(packed, size + 1)
    if method == zipfile.ZIP_LZMA:  # with its header rewritten as that of an .lzma file
        alone = packed[4:9] + struct.pack("<q", -1) + packed[9:]
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE, 2**31).decompress(alone, size)
    raise ValueError(f"unsupported compression type {method}; zip it again with Deflate")


def _aes(packed: bytes, password: bytes, member: AESZipInfo) -> bytes:
    start = AESZipDecrypter.encryption_header_length(member)
    try:
        decrypter = AESZipDecrypter(member, password, packed[:start])
    except RuntimeError:
        raise ValueError(_WRONG_PASSWORD) from None
    data = decrypter.decrypt(packed[start : -decrypter.hmac_size])
    decrypter.check_hmac(packed[-decrypter.hmac_size :])
    return data


def _zipcrypto(packed: bytes, password: bytes, member: AESZipInfo) -> bytes:
    """PKWARE's traditional cipher (APPNOTE, section 6.1). The twelfth byte checks the password."""
    stream = np.frombuffer(password + packed, np.uint8).copy()
    _decipher(stream, len(password), _CRC_TABLE)
    hour, minute = member.date_time[3:5]
    check = hour << 3 | minute >> 3 if member.flag_bits & _STREAMED else member.CRC >> 24
    if stream[len(password) + 11] != check:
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
