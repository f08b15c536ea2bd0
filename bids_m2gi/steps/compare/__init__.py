"""Comparing the groups: graph metrics, edges and head motion."""
