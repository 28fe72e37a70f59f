"""Fit a head under a Lightning Trainer."""
