"""Read a folder of fGSEA tables, `TISSUE/MISSION_fgsea_DB.csv`, and count each mission's vote."""

import re
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import numpy as np

from minirlhf.data.rows import Row, column
from minirlhf.data.tables import number, read_table
from minirlhf.errors import UserError, notice
from minirlhf.files import AnyPath

SIGNIFICANCE = 0.05
_LEADING_EDGE = re.compile(r"leading[ _.]?edge", re.IGNORECASE)


@dataclass(frozen=True)
class Enrichment:
    """One pathway in one mission."""

    nes: float | None
    padj: float | None
    genes: tuple[str, ...] = ()  # the leading edge, strongest first

    @property
    def vote(self) -> str:
        """Returns up or down by the sign of NES, or none where padj is not below SIGNIFICANCE."""
        if self.padj is None or self.padj >= SIGNIFICANCE or not self.nes:
            return "none"
        return "up" if self.nes > 0 else "down"


@dataclass
class Tissue:
    name: str
    missions: dict[str, dict[str, Enrichment]] = field(default_factory=dict)  # mission, then pathway
    files: list[Path] = field(default_factory=list, compare=False)  # the tables that were read

    def pathways(self) -> list[str]:
        return sorted({pathway for results in self.missions.values() for pathway in results})

    def voting(self, pathway: str, vote: str) -> list[str]:
        return [
            name for name, found in self.missions.items() if pathway in found and found[pathway].vote == vote
        ]

    def consensus(self, pathway: str) -> str | None:
        """Returns UP or DOWN, as rows spell them, where two missions or more say so and none the opposite."""
        up, down = len(self.voting(pathway, "up")), len(self.voting(pathway, "down"))
        return None if min(up, down) or max(up, down) < 2 else "UP" if up else "DOWN"

    def mean_correlation(self) -> float | None:
        """Spearman's correlation of NES, averaged over pairs of missions."""
        correlations = []
        for one, other in combinations(self.missions.values(), 2):
            pairs = [(one[name].nes, other[name].nes) for name in sorted(one.keys() & other.keys())]
            scores = np.array([pair for pair in pairs if None not in pair], dtype=float)  # [pathways, 2]
            if len(scores) >= 3 and np.ptp(scores, axis=0).all():
                correlations.append(np.corrcoef(_ranks(scores[:, 0]), _ranks(scores[:, 1]))[0, 1])
        return float(np.mean(correlations)) if correlations else None


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    ordered = np.sort(values)
    return np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")


def read_tissues(folder: AnyPath, database: str) -> list[Tissue]:
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise UserError(f"{folder} is not a folder. Name the one that holds a folder of tables per tissue.")
    table_name = re.compile(rf"(.+)_fgsea_{database}\.(?:csv|tsv|txt)(?:\.gz)?", re.IGNORECASE)
    tissues = []
    for place in sorted(root.iterdir()):
        if not place.is_dir() or place.name.lower() == "summary" or place.name.startswith((".", "__")):
            continue
        tissue = Tissue(place.name)
        for path in sorted(place.iterdir()):
            if path.name.startswith((".", "~$")):  # what macOS and Excel leave beside a file
                continue
            if named := table_name.fullmatch(path.name):
                _add_table(tissue, path, named[1])
            elif database in path.name.lower():
                notice(f"{path}: skipped, as its name is not MISSION_fgsea_{database}.csv.")
        if tissue.missions:
            tissues.append(tissue)
    if not tissues:
        raise UserError(
            f"{folder} has no tables named TISSUE/MISSION_fgsea_{database}.csv. Check pathway_db."
        )
    return tissues


def _add_table(tissue: Tissue, path: Path, mission_of_file: str) -> None:
    missions: dict[str, dict[str, Enrichment]] = {}
    for row in read_table(path, expect=("pathway", "padj", "nes")):
        pathway = column(row, "pathway").strip().upper()
        mission = row.get("mission", "").strip() or mission_of_file
        results = missions.setdefault(mission, {})
        if not pathway:
            raise UserError(f"{row.where}: the pathway is empty. Name it, or remove the row.")
        if pathway in results:
            raise UserError(f"{row.where}: {pathway[:80]} is listed twice for {mission}. Keep one row.")
        if mission in tissue.missions:
            raise UserError(
                f"{row.where}: another {tissue.name} table has mission {mission}. Keep one table."
            )
        results[pathway] = _enrichment(row)
    tissue.missions |= missions
    tissue.files.append(path)


def _enrichment(row: Row) -> Enrichment:
    nes, padj = number(row, "nes"), number(row, "padj")
    if padj is not None and not 0 <= padj <= 1:
        raise UserError(f"{row.where}: padj is {padj:g}. It must be from 0 to 1, or NA.")
    leading_edge = next((text for name, text in row.items() if _LEADING_EDGE.match(name)), "")
    genes = re.findall(r"\w[\w.-]*", leading_edge.removeprefix("c("))  # R may write c("Ldha", "Pgk1")
    return Enrichment(nes, padj, tuple(genes))
