"""Telephony denial of service: call logs, scenarios and detectors."""
