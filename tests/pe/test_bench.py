from qlab.bench.pe import _copy_launchers, _picture_rows, _zip_rows, folder_rows


def test_the_peers_agree_with_the_reader_on_a_folder_a_zip_and_pictures(folder, tmp_path):
    real = _copy_launchers(tmp_path / "real", 2)
    rows = folder_rows(folder) + _zip_rows(real, "launchers") + _picture_rows(real, "launchers")
    assert [row["peer_time"] for row in rows] == ["measured"] * 3 + [
        "yardstick"
    ]  # they raise if they disagree
