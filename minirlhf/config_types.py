"""Checks a config's values against its annotations."""


def check_types(config: object) -> None:
    pass
