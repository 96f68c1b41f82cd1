"""Zips for the tests. No Python library writes ZipCrypto, so a plain encrypter is spelled out here."""

import zipfile
import zlib
from random import Random

import pyzipper

PASSWORD = "pässword 1"


def contents(folder, prefix=""):
    return {
        prefix + p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


def write_zip(path, files, cipher=None, compression=zipfile.ZIP_DEFLATED):
    if cipher == "zipcrypto":
        return _write_zipcrypto(path, files)
    with pyzipper.AESZipFile(
        path, "w", compression, encryption=pyzipper.WZ_AES if cipher else None
    ) as archive:
        if cipher:
            archive.setpassword(PASSWORD.encode())
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def patch_directory(path, offset, value):
    """Overwrite a field of the first member's entry in the central directory."""
    data = bytearray(path.read_bytes())
    start = int.from_bytes(data[-6:-2], "little") + offset
    data[start : start + len(value)] = value
    path.write_bytes(data)


def _write_zipcrypto(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            crc = zlib.crc32(data)
            archive.writestr(
                name,
                _encrypt(Random(name).randbytes(11) + bytes([crc >> 24]) + zlib.compress(data, wbits=-15)),
            )
            member = archive.getinfo(name)  # readers go by the directory, which is written on closing
            member.flag_bits |= 1
            member.CRC, member.file_size, member.compress_type = crc, len(data), zipfile.ZIP_DEFLATED
    with zipfile.ZipFile(path) as archive:  # the standard library vouches for the encrypter
        assert archive.read(name, PASSWORD.encode()) == data
    return path


def _encrypt(data):
    keys = [0x12345678, 0x23456789, 0x34567890]

    def update(byte):
        keys[0] = zlib.crc32(bytes([byte]), keys[0] ^ 0xFFFFFFFF) ^ 0xFFFFFFFF
        keys[1] = ((keys[1] + (keys[0] & 255)) * 134775813 + 1) % 2**32
        keys[2] = zlib.crc32(bytes([keys[1] >> 24]), keys[2] ^ 0xFFFFFFFF) ^ 0xFFFFFFFF

    for byte in PASSWORD.encode():
        update(byte)
    secret = bytearray()
    for byte in data:
        secret.append(byte ^ ((keys[2] | 2) * ((keys[2] | 2) ^ 1) >> 8) & 255)
        update(byte)
    return bytes(secret)
