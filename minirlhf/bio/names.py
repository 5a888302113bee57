"""How databases, pathways and tissues are written."""

import re
from collections.abc import Sequence

DATABASES = ("hallmark", "kegg", "reactome", "mitocarta")


def key(name: str) -> str:
    """Returns a name without its case, spacing and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def database_of(pathway: str) -> str | None:
    """Returns "hallmark" for `HALLMARK_DNA_REPAIR`, and None for a name with no such prefix."""
    prefix, _, rest = pathway.partition("_")
    return prefix.lower() if rest and prefix.lower() in DATABASES else None


def display_name(pathway: str) -> str:
    """Returns `HALLMARK_DNA_REPAIR` as "Dna Repair", which is how BioRLHF's rows spell it."""
    name = pathway.partition("_")[2] if database_of(pathway) else pathway
    return spoken(name).title()


def spoken(name: str) -> str:
    return name.replace("_", " ")


def listing(names: Sequence[str], last: str = "and") -> str:
    """Returns the names as in a sentence: "eye, liver and skin"."""
    return f" {last} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
