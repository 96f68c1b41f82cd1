"""Figures in one style."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "experiments": ["gram_growth", "intervals", "scores_by_size", "spectra", "speed_ratios"],
        "kernels": [
            "against_exact",
            "against_qubits",
            "chip_layout",
            "decision_regions",
            "kernel_matrix",
            "labelled_points",
            "similarity_map",
        ],
        "monitor": ["detection_curves", "episode_map", "surge_figure", "timeline", "write_alert_page"],
        "pe": ["byte_pictures", "class_overview", "field_ranking", "gallery"],
        "style": ["colour"],
        "tdos": ["call_maps", "call_timelines", "hourly_curves", "rates_by_threshold", "z_by_case"],
    },
)
