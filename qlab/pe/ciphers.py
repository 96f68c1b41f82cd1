"""The two zip ciphers, as quicker stand-ins for pyzipper's own."""

import hashlib
import hmac
import zlib
from typing import Any

import numpy as np
from Cryptodome.Cipher import AES
from Cryptodome.Util import Counter
from pyzipper.zipfile import CRCZipDecrypter
from pyzipper.zipfile_aes import WZ_KEY_LENGTHS, AESZipDecrypter

from qlab._base.compiled import compiled

# CRC-32's byte table, recovered from zlib by undoing its inversions.
_CRC_TABLE = np.array([zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)], np.int64)


class HashlibAES(AESZipDecrypter):
    """WinZip's AES. Each member derives its own key, which in the library costs more than inflating it."""

    def __init__(self, member: Any, pwd: bytes, encryption_header: bytes) -> None:
        length, salt, check = (
            WZ_KEY_LENGTHS[member.wz_aes_strength],
            encryption_header[:-2],
            encryption_header[-2:],
        )
        keys = hashlib.pbkdf2_hmac("sha1", pwd, salt, 1000, 2 * length + len(check))
        if keys[2 * length :] != check:
            raise RuntimeError("Bad password")
        self.filename = member.filename
        self.decypter = AES.new(keys[:length], AES.MODE_CTR, counter=Counter.new(128, little_endian=True))
        self.hmac = hmac.new(keys[length : 2 * length], digestmod="sha1")


class CompiledZipCrypto(CRCZipDecrypter):
    """The library's cipher is a Python loop, which would take most of a day on the paper's corpus."""

    key0: int
    key1: int
    key2: int

    def decrypt(self, data: bytes) -> bytes:
        plain = np.frombuffer(data, np.uint8).copy()
        self.key0, self.key1, self.key2 = _decrypt(plain, self.key0, self.key1, self.key2, _CRC_TABLE)
        return plain.tobytes()


@compiled()
def _decrypt(data: np.ndarray, key0: int, key1: int, key2: int, table: np.ndarray) -> tuple[int, int, int]:
    """PKWARE's traditional cipher (APPNOTE, section 6.1), in place. Returns the keys that follow."""
    for position in range(len(data)):
        mixed = (key2 | 2) & 0xFFFF
        byte = data[position] ^ (((mixed * (mixed ^ 1)) >> 8) & 0xFF)
        data[position] = byte
        key0 = (key0 >> 8) ^ table[(key0 ^ byte) & 0xFF]
        key1 = ((key1 + (key0 & 0xFF)) * 134775813 + 1) & 0xFFFFFFFF
        key2 = (key2 >> 8) ^ table[(key2 ^ (key1 >> 24)) & 0xFF]
    return key0, key1, key2
