"""Figures of merit of a calibration curve: back-calculated standards and detection limits."""
