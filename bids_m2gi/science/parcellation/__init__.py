"""Atlases learnt from voxel connectivity (Qu et al. 2020), and their evaluation."""
