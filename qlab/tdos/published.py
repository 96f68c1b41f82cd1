"""Figures from the text of Rosa-Remedios, Caballero-Gil and Molina-Gil, measured on their private records."""

import pandas as pd

SOURCE = "published figures, from the authors' private records and their own scenarios: other data than ours"


def published_rates() -> pd.DataFrame:
    """Section 4.3: the rates over all four baselines, in per cent."""
    rows = [
        ("quantum", 2.0, 23.91, 0.0),
        ("quantum", 4.3, 17.39, 0.0),
        ("harmonic", 2.0, 21.74, 4.17),
        ("harmonic", 2.8, 15.22, 8.33),
    ]
    table = pd.DataFrame(rows, columns=["detector", "threshold", "FPR (%)", "FNR (%)"])
    return table.set_index(["detector", "threshold"])


def published_times() -> pd.DataFrame:
    """Section 4.7: seconds for one data set, on the authors' computer."""
    rows = [
        ("quantum, by Qiskit", "any", 35.0, 36.0),
        ("harmonic", "scenario", 0.52, 0.52),
        ("harmonic", "historical year", 1.19, 2.78),
    ]
    return pd.DataFrame(rows, columns=["kernel", "data set", "from (s)", "to (s)"])
