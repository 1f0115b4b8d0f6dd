"""The tables and pictures that a set of records makes, before any is written."""

from collections.abc import Sequence
from typing import Any

from evalkit.records.schema import BaseRecord
from evalkit.report import describe, pictures
from evalkit.report.comparisons import comparisons
from evalkit.report.concepts import concept_tables
from evalkit.report.long_context import loss_tables, needle_tables
from evalkit.report.published import published
from evalkit.report.rankings import rankings
from evalkit.report.task_tables import task_tables


class Contents:
    def __init__(self, records: Sequence[BaseRecord]) -> None:
        def of_kind(kind: str) -> list[Any]:
            return [record for record in records if record.kind == kind]

        scores, curves, needles, tasks = map(of_kind, ("score", "curve", "needle", "tasks"))
        self.names = names = describe.display_names([*scores, *curves, *needles, *tasks])
        self.rankings = rankings(scores, names)
        self.by_length = [*task_tables(tasks, names), *loss_tables(curves, names), *needle_tables(needles, names)]
        others = comparisons(of_kind("compare")), published(scores), *concept_tables(of_kind("concepts"))
        self.others = [table for table in others if table]
        headline: Any = self.rankings[0] if self.rankings else None
        self.of_sizes = pictures.of_sizes([row[0] for row in headline.records], headline.title) if headline else []
        of_tables = [picture for table in self.by_length for picture in pictures.of_table(table)]
        self.pictures = [*self.of_sizes, *of_tables, *pictures.of_long_context([*curves, *needles])]
