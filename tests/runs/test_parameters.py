import pytest

from qlab.runs.parameters import checked, declared, read_parameter_file

CELL = """
seed: int = 0  # the seed
rate: float = 0.1
flag: bool = True
name: str = "a=b"  # holds é and #
shots: int | None = 1000
label: str | None = None
width: float | str = "auto"
sizes: list[list[int]] = [
    [1, 2],
]  # pairs
qubits: list[int] = [3]
files: str | list[str] = "generated"
axis: int | list[int | None] | None = None
columns: dict[str, str] = {}
"""
PARAMETERS = declared(CELL)


def test_declarations_keep_defaults_and_comments():
    assert PARAMETERS["name"].default == "a=b"
    assert PARAMETERS["name"].help == "holds é and #"
    assert (PARAMETERS["sizes"].default, PARAMETERS["sizes"].help) == ([[1, 2]], "pairs")


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("rate", "1e-3", 0.001),
        ("flag", "false", False),
        ("flag", "no", False),
        ("name", "no", "no"),
        ("name", "10:00", "10:00"),
        ("name", "12e45678", "12e45678"),
        ("name", "null", "null"),
        ("shots", "null", None),
        ("shots", "10", 10),
        ("label", "007", "007"),
        ("width", "0.5", 0.5),
        ("width", "auto", "auto"),
        ("qubits", "7", [7]),
        ("qubits", "3,7", [3, 7]),
        ("sizes", "[[500, 100], [20, 10]]", [[500, 100], [20, 10]]),
        ("files", "a, b.csv", "a, b.csv"),
        ("files", "[a.csv, b.csv]", ["a.csv", "b.csv"]),
        ("axis", "null", None),
        ("axis", "100", 100),
        ("axis", "[null, 100]", [None, 100]),
        ("columns", "{time: Call Date}", {"time": "Call Date"}),
    ],
)
def test_a_value_means_the_same_in_a_file_and_on_the_command_line(tmp_path, name, written, value):
    file = tmp_path / "p.yaml"
    file.write_text(f"{name}: {written}\n")
    for values in (read_parameter_file(file), {name: written}):
        result = checked(values, PARAMETERS, "nb")[name]
        assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("seed", "1.5"),
        ("seed", True),
        ("seed", ""),
        ("rate", "12e45678"),
        ("flag", "perhaps"),
        ("name", 600),
        ("name", ["a"]),
        ("qubits", "[3, seven]"),
        ("qubits", "[3"),
        ("columns", ["a"]),
    ],
)
def test_a_wrong_type_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"Parameter '{name}' of nb must be"):
        checked({name: value}, PARAMETERS, "nb")


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(ValueError, match=r"no parameter 'qbits'\. Did you mean 'qubits'"):
        checked({"qbits": "3"}, PARAMETERS, "nb")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("seed: 1\nseed: 2", "set twice"), ("- 1", "name: value"), ("a: [", "not valid YAML")],
)
def test_a_bad_file_names_the_cause(tmp_path, content, cause):
    (tmp_path / "p.yaml").write_text(content)
    with pytest.raises(ValueError, match=cause):
        read_parameter_file(tmp_path / "p.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_read_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "p.yaml").write_bytes("label: Clasificación\r\nname: año.csv\r\n".encode(encoding))
    assert read_parameter_file(tmp_path / "p.yaml") == {"label": "Clasificación", "name": "año.csv"}
