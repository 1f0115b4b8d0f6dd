"""What `evalkit show` finds. It quotes the user's text, and so is never stored."""

from pydantic import Field

from evalkit.records.schema import Part, TokenGap, Trial


class HardDocument(Part):
    number: int  # From 1, in the order of the text.
    name: str | None
    bytes: int
    bits_per_byte: list[float]  # For each record.


class HardToken(Part):
    """Where two tokenizers differ, the text between two places at which both cut."""

    document: int
    document_name: str
    line: int  # From 1.
    before: str
    token: str
    after: str
    losses: list[float]  # For each record, in nats.
    expected: list[str] = Field(default_factory=list)  # Each record's likeliest token there.


class HardSpan(Part):
    document: int
    document_name: str | None
    start: int | None  # Its first target, in tokens from the document's start.
    losses: dict[int, float]  # By context, in nats a token.


class Failure(Part):
    row: str  # A task, or a needle's depth.
    ctx: int
    score: float  # Of its cell.
    prompt: str  # As `--show-prompt` takes it.
    trial: Trial


class Findings(Part):
    title: str
    documents: list[HardDocument] = Field(default_factory=list)
    tokens: list[HardToken] = Field(default_factory=list)
    diverging: list[TokenGap] = Field(default_factory=list)  # Of a record of `compare`.
    spans: list[HardSpan] = Field(default_factory=list)
    trials: int = 0
    failed: int = 0
    failures: list[Failure] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)  # What could not be shown, and what would show it.
