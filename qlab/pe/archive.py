"""Zip members, decrypted and expanded in memory and never written to disk."""

import bz2
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import pyzipper
from isal import isal_zlib
from pyzipper.zipfile_aes import AESZipExtFile

from qlab.pe.ciphers import CompiledZipCrypto, HashlibAES
from qlab.pe.headers import require_signature
from qlab.pe.skip import TOO_LARGE, Skip, unreadable
from qlab.pe.sources import Entry, change_stamp

PASSWORD_VARIABLE = "QLAB_ZIP_PASSWORD"
_PROBES = 9


@dataclass(frozen=True)
class Archive:
    path: Path
    password: bytes | None = field(repr=False)
    stamp: str
    cost: ClassVar[int] = 4

    @classmethod
    def at(cls, path: Path, password: str | bytes | None) -> "Archive":
        return cls(
            path, password.encode() if isinstance(password, str) else password, change_stamp(path.stat())
        )

    def entries(self) -> list[Entry]:
        try:
            with pyzipper.AESZipFile(self.path) as archive:
                members = archive.infolist()
        except (pyzipper.BadZipFile, NotImplementedError, ValueError) as error:
            raise ValueError(f"{self.path.name} is a damaged or incomplete zip: {error}") from None
        # Some Windows tools separate folders with backslashes.
        entries = [Entry(member.filename.replace("\\", "/"), member) for member in members]
        entries = [entry for entry in entries if not entry.name.endswith("/")]
        self._check_password([entry.handle for entry in entries if entry.handle.is_encrypted][:_PROBES])
        return sorted(entries, key=lambda entry: entry.name)

    def _check_password(self, encrypted: list[Any]) -> None:
        """Try several members' encryption headers, since ZipCrypto accepts one wrong password in 256."""
        how = f"Set the environment variable {PASSWORD_VARIABLE}, or pass password= to read_pe."
        if encrypted and not self.password:
            raise ValueError(f"{self.path.name} needs a password. {how}")
        refused = 0
        for member in encrypted:
            try:
                self._open(member).close()
            except Exception as error:  # other faults concern one member, and `load` reports them
                refused += str(error).startswith("Bad password")
        if 2 * refused > len(encrypted):
            raise ValueError(f"The password for {self.path.name} is wrong. {how}")

    def describe(self, handle: Any) -> tuple[int, str]:
        return handle.file_size, f"{handle.header_offset} {self.stamp}"

    def load(self, handle: Any, size: int, only_pe: bool = True) -> bytes:
        try:
            with self._open(handle) as member:
                start = member.read(4)
                if only_pe:
                    require_signature(start)
                return start + member.read(size)
        except Skip:
            raise
        except NotImplementedError as error:
            raise unreadable(ValueError(f"unsupported {error}; zip it again with Deflate")) from None
        except Exception as error:  # each decompressor has errors of its own
            raise unreadable(error) from None

    def _open(self, member: Any) -> "_Member":
        # Straight to the member: a worker need not read a directory of 200,000 entries again.
        file = self.path.open("rb")
        try:
            file.seek(member.header_offset)
            return _Member(file, "r", member, close_fileobj=True, pwd=self.password)
        except BaseException:
            file.close()
            raise


class _Member(AESZipExtFile):
    def setup_crczipdecrypter(self) -> type:
        super().setup_crczipdecrypter()
        return CompiledZipCrypto

    def setup_aeszipdecrypter(self) -> type:
        super().setup_aeszipdecrypter()
        return HashlibAES

    def get_decompressor(self, compress_type: int) -> Any:
        if compress_type == pyzipper.ZIP_DEFLATED:
            return isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)  # over twice as quick as zlib
        decompressor = super().get_decompressor(compress_type)
        if compress_type in (pyzipper.ZIP_BZIP2, pyzipper.ZIP_LZMA):  # the library bounds only Deflate
            return _Bounded(decompressor, self._zinfo.file_size)
        return decompressor


class _Bounded:
    """A decompressor that stops once a member outgrows the size that the archive declares."""

    def __init__(self, decompressor: Any, size: int) -> None:
        self.decompressor, self.room, self.eof = decompressor, size, False

    def decompress(self, data: bytes) -> bytes:
        pieces = []
        for start in range(0, len(data), 2048):  # LZMA takes no limit, but 2 kB of it expands to under 16 MB
            limit = [self.room + 1] if isinstance(self.decompressor, bz2.BZ2Decompressor) else []
            pieces.append(self.decompressor.decompress(data[start : start + 2048], *limit))
            self.room -= len(pieces[-1])
            if self.room < 0:
                raise Skip(TOO_LARGE, "it expands past the size that the archive declares")
            if self.decompressor.eof:
                self.eof = True
                break
        return b"".join(pieces)
