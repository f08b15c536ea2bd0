"""The connectional brain template: training and scoring it, or applying a stored one."""
