"""Figures in one style. Functions take and return axes."""
