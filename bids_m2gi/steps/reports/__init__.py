"""The subject's page and the group's."""
