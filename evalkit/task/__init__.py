"""Tasks make samples and grade replies. To add one, subclass `SceneTask`, `NeedleTask` or `Task`, and list it here."""

from evalkit.task.aggregation import CommonWords, FrequentWords
from evalkit.task.interface import Task
from evalkit.task.learning import Copying, ManyShot
from evalkit.task.retrieval import (
    Catalogue,
    DenseKeys,
    Indirect,
    MultiKey,
    MultiQuery,
    MultiValue,
    NthReply,
    OneNeedle,
    Passkey,
    SeveralKeys,
    SeveralValues,
)
from evalkit.task.tracing import Chain, Graph, Stories, Variables

# Raise it with any change to what built-in tasks ask or how they grade. `tests/test_suite.py` holds their prompts.
SUITE_VERSION = 1
SUITE: list[type[Task]] = [OneNeedle, DenseKeys, SeveralValues, SeveralKeys, Indirect, NthReply]
SUITE += [Variables, Stories, Graph, CommonWords, FrequentWords, ManyShot, Copying]
_ONE_A_HAYSTACK: list[type[Task]] = [Passkey, Catalogue, MultiKey, MultiValue, MultiQuery, Chain]
TASKS = {kind.name: kind for kind in (*_ONE_A_HAYSTACK, *SUITE)}
