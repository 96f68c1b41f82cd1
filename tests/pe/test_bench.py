from qlab.bench.pe import _copy_launchers, _zip_rows, folder_rows


def test_the_peers_agree_with_the_reader_on_a_folder_and_a_zip(folder, tmp_path):
    rows = folder_rows(folder) + _zip_rows(_copy_launchers(tmp_path / "real", 2), "launchers")
    assert [row["peer_time"] for row in rows] == ["measured"] * 3  # `race` raises if they disagree
