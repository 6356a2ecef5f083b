"""Membership of pictures: their scores and calibrations."""
