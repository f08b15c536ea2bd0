"""Connectional brain templates (CBTs): two models, their shared trainer, and their evaluation."""
