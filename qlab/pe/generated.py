"""The generated corpus: seeded, inert files in families that look alike. None of it is malware.

Each class has six families, two each of plain code, resource-heavy and packed-looking files. A share
`OVERLAP` of each class is drawn from the other class's families, and nothing else depends on the label.
So no classifier can expect an accuracy above `1 - OVERLAP`.
"""

from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qlab._base.progress import progress
from qlab.pe.features import DOS, FILE, GENERATED_MARK, OPTIONAL_32, OPTIONAL_64, PAGE, SECTION, SECTOR
from qlab.pe.labels import CLASSES
from qlab.pe.sources import File, Source

OVERLAP = 0.12
_POOL = 2**20
_TYPICAL_SIZE = 40_000  # which only plans the batches
_YEAR = 31_556_952
_TRAPS = b"\xcc" * 64
_HEADERS, _DIRECTORIES = 1024, 16
_CODE, _DATA = 0x40000020, 0x40000040  # both readable, neither executable
_DOS_FIELDS = {"e_magic": 0x5A4D, "e_cblp": 144, "e_cp": 3, "e_cparhdr": 4, "e_maxalloc": 0xFFFF, "e_sp": 184}


class Family(NamedTuple):
    kilobytes: int  # the median size
    sections: str  # name:texture:share of the file
    wide: float  # the share of 64-bit files
    dll: float
    linker: int
    year: int


FAMILIES = (
    (
        Family(42, ".text:code:70 .rdata:text:18 .data:sparse:7 .reloc:table:5", 0.6, 0.7, 14, 2018),
        Family(17, ".text:code:45 .rdata:table:35 .data:sparse:20", 0.2, 0.5, 8, 2008),
        Family(48, ".text:code:20 .data:sparse:8 .rsrc:bitmap:72", 0.4, 0.6, 10, 2012),
        Family(22, ".text:code:12 .rsrc:wide:80 .reloc:table:8", 0.3, 0.8, 9, 2010),
        Family(75, ".text:code:30 .rdata:text:8 .rsrc:bitmap:10 .data:packed:52", 0.2, 0.1, 6, 2014),
        Family(38, ".pack0:packed:75 .rsrc:wide:25", 0.4, 0.3, 12, 2016),
    ),
    (
        Family(40, ".text:code:55 .data:sparse:30 .rdata:text:15", 0.2, 0.3, 6, 2009),
        Family(20, ".text:code:78 .rdata:text:12 .data:table:5 .reloc:table:5", 0.5, 0.6, 14, 2017),
        Family(72, ".text:code:18 .rdata:text:7 .rsrc:bitmap:45 .data:packed:30", 0.3, 0.2, 9, 2013),
        Family(24, ".text:code:25 .data:text:35 .rsrc:bitmap:40", 0.3, 0.5, 10, 2011),
        Family(46, ".pack0:packed:90 .pack1:table:4 .rsrc:bitmap:6", 0.2, 0.3, 8, 2012),
        Family(18, ".text:code:15 .data:packed:70 .rsrc:sparse:15", 0.4, 0.5, 12, 2016),
    ),
)

# What real collections hold besides good files, for notebook 01 to find: name, and the file it is made from.
FLAWS = {
    "benign/copy": (0, None),
    "malware/copy-1": (1, None),
    "malware/copy-2": (3, None),
    "benign/disputed": (-1, None),
    "malware/disputed": (-1, None),
    "malware/empty": (1, 0),
    "malware/cut-in-header": (1, 50),
    "benign/not-a-program": (0, 1),
}


@cache
def _textures() -> dict[str, bytes]:
    """Random bytes with the look of each kind of content. Sections are cut from these."""
    rng = np.random.default_rng(0)

    def drawn(values: bytes, decay: float) -> np.ndarray:
        weights = np.arange(1, len(values) + 1) ** -decay
        urn = np.repeat(np.frombuffer(values, np.uint8), np.ceil(weights / weights.sum() * 4096).astype(int))
        return urn[rng.integers(len(urn), size=_POOL)]

    def runs(length: int, high: int) -> np.ndarray:
        return np.repeat(rng.integers(high, size=_POOL // length), length)

    noise, position = rng.integers(256, size=_POOL, dtype=np.uint8), np.arange(_POOL)
    text = drawn(b"e\0taoinsr lcdumpSGfghCEAyPRIbvw.TDx_kLMFWN0123456789", 0.7)
    textures = {
        "code": drawn(b"\x00\xff\x8b\x48\x89\x24\xe8\x0f\x45\x83" + bytes(noise[:600]), 0.9),
        "text": text,
        "wide": text * (position % 2 == 0),
        "sparse": noise * (runs(16, 8) == 0),
        "table": noise * (position % 4 < 2),
        "bitmap": 110 + runs(512, 140) + noise % 6,
        "packed": noise,
    }
    return {name: values.astype(np.uint8).tobytes() for name, values in textures.items()}


def generate_file(number: int, seed: int = 0) -> bytes:
    """File `number` of the corpus with this seed. Even numbers are labelled benign, odd ones malware."""
    rng = np.random.default_rng([seed, number % 2**32])
    borrowed, pick, wide, dll, toolchain, console, checksum = rng.random(7).tolist()
    families = FAMILIES[(number + (borrowed < OVERLAP)) % 2]
    family = families[int(pick * len(families))]

    plan = [part.split(":") for part in family.sections.split()]
    size_noise, year_noise, *section_noise = rng.normal(size=2 + len(plan)).tolist()
    size = 1024 * family.kilobytes * 1.3**size_noise
    sections = []
    for (name, texture, share), noise, place in zip(plan, section_noise, rng.random(len(plan)), strict=True):
        length = int(size * int(share) / 100 * 1.3**noise) + 1
        start = int(place * (_POOL - length))
        sections.append((name.encode(), _textures()[texture][start : start + length]))

    linker = family.linker if toolchain < 0.6 else (6, 8, 9, 10, 12, 14)[int((toolchain - 0.6) / 0.4 * 6)]
    system = 4 + (linker >= 9) + (linker >= 12)
    fields = {
        "e_lfanew": 128 + 8 * linker,
        "TimeDateStamp": int((family.year - 1970 + 3 * year_noise) * _YEAR),
        "MajorLinkerVersion": linker,
        "MajorOperatingSystemVersion": system,
        "MajorSubsystemVersion": system,
        "CheckSum": int(size * (1 + checksum)) if checksum < 0.5 else 0,
        "Subsystem": 3 if console < 0.3 else 2,
        "DllCharacteristics": 0x8140 if linker >= 9 else 0x100,
    }
    return inert_file(sections, fields, wide < family.wide, dll < family.dll)


def inert_file(sections: list[tuple[bytes, bytes]], fields: dict[str, int], wide: bool, dll: bool) -> bytes:
    """A valid PE32 file, or PE32+ if `wide`, of (name, content) sections, the first of them the code.

    It can do nothing: it has no imports, no section may execute, and the entry point is a row of breakpoints.
    """
    table, bodies, address, offset = [], [], PAGE, _HEADERS
    for number, (name, content) in enumerate(sections):
        content = content if number else _TRAPS + content
        bodies.append(content + bytes(-len(content) % SECTOR))
        entry = {
            "Misc_VirtualSize": len(content),
            "VirtualAddress": address,
            "SizeOfRawData": len(bodies[-1]),
            "PointerToRawData": offset,
            "Characteristics": _DATA if number else _CODE,
        }
        table.append(name.ljust(8, b"\0") + SECTION.pack(entry)[8:])
        address += _whole_pages(len(content))
        offset += len(bodies[-1])

    optional = OPTIONAL_64 if wide else OPTIONAL_32
    fields = {
        **_DOS_FIELDS,
        "e_lfarlc": 64,
        "e_lfanew": 128,
        "Machine": 0x8664 if wide else 0x14C,
        "NumberOfSections": len(sections),
        "SizeOfOptionalHeader": optional.size + 8 * _DIRECTORIES,
        "Characteristics": (0x22 if wide else 0x102) | (0x2000 if dll else 0),
        "Magic": 0x20B if wide else 0x10B,
        "SizeOfCode": len(bodies[0]),
        "SizeOfInitializedData": offset - _HEADERS - len(bodies[0]),
        "AddressOfEntryPoint": PAGE,
        "BaseOfCode": PAGE,
        "BaseOfData": PAGE + _whole_pages(len(bodies[0])),
        "ImageBase": (0x180000000 if dll else 0x140000000) if wide else (0x10000000 if dll else 0x400000),
        "SectionAlignment": PAGE,
        "FileAlignment": SECTOR,
        "SizeOfImage": address,
        "SizeOfHeaders": _HEADERS,
        "SizeOfStackReserve": 2**20,
        "SizeOfStackCommit": PAGE,
        "SizeOfHeapReserve": 2**20,
        "SizeOfHeapCommit": PAGE,
        "NumberOfRvaAndSizes": _DIRECTORIES,
        **fields,
    }
    dos = (DOS.pack(fields) + GENERATED_MARK).ljust(fields["e_lfanew"], b"\0")
    headers = [dos, b"PE\0\0", FILE.pack(fields), optional.pack(fields), bytes(8 * _DIRECTORIES), *table]
    return b"".join([b"".join(headers).ljust(_HEADERS, b"\0"), *bodies])


def _whole_pages(size: int) -> int:
    return size + -size % PAGE


def generated_source(files: int, seed: int = 0, flaws: bool = False) -> Source:
    """Files that are made when they are read. `flaws` adds some that a reader has to skip."""
    recipes = {f"{CLASSES[number % 2]}/{number:06d}": (number, None) for number in range(files)}
    listed = [
        File(name, _TYPICAL_SIZE, name, partial(_cut_file, number, seed, length))
        for name, (number, length) in sorted((recipes | (FLAWS if flaws else {})).items())
    ]
    return Source("generated corpus", None, listed)


def _cut_file(number: int, seed: int, length: int | None, signature: bytes) -> bytes:
    return generate_file(number, seed)[:length]


def write_corpus(folder: str | Path, files: int = 200, seed: int = 0, *, flaws: bool = False) -> Path:
    """Write inert generated PE files into the subfolders `benign` and `malware`. None is a program.

    Parameters
    ----------
    folder : str or Path
        A new or empty folder.
    files : int
        How many files to write, half of them in each class.
    seed : int
        The same seed gives the same files.
    flaws : bool
        Whether to add copies and broken files, as real collections have.

    Returns
    -------
    Path
        The folder.
    """
    folder = Path(folder).expanduser()
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty, and generated files must not mix with real ones.")
    for name in CLASSES:
        (folder / name).mkdir(parents=True)
    for file in progress(generated_source(files, seed, flaws).files, "Writing generated files"):
        (folder / file.name).write_bytes(file.read(b""))
    return folder
