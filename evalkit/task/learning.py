"""Tasks that need no instruction, and so also tell small base models apart: learning from examples, and copying."""

from itertools import combinations, permutations

from evalkit.corpus.documents import Message
from evalkit.task.draws import Draws
from evalkit.task.interface import Cell, Sample
from evalkit.task.scenes import Question, Scene, SceneTask, questions_for
from evalkit.task.words import TOPICS


class ManyShot(SceneTask):
    """After HELMET: labels are shuffled numbers, and examples come in rounds that hold each label once.

    An example is two words of one topic. Half the questions pair words that the examples have in other pairs. The
    other half have words that no example has, so only their meaning tells the label.
    """

    name, family = "many-shot", "learning"
    has_depths = has_prose = uses_template = False
    fewest_pieces, max_new_tokens = len(TOPICS), 8

    def size(self, ctx: int) -> int:
        return questions_for(ctx)

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        random, labels = draws.random, draws.random.sample(range(10, 100), len(TOPICS))
        words = [random.sample(topic, len(topic)) for topic in TOPICS]
        unseen = [list(permutations(topic[:3], 2)) for topic in words]
        pairs = [random.sample(every := list(combinations(topic[3:], 2)), len(every)) for topic in words]
        # Only half the topics are asked for. The examples of the others can then stand next to the question.
        asked, parity = random.sample(topics := range(len(TOPICS)), len(topics) // 2), random.randrange(2)
        questions = []
        for number, topic in enumerate((asked * size)[:size]):
            pair = (unseen if (number + number // len(asked)) % 2 == parity else pairs)[topic].pop()
            questions.append(Question("{} and {} ->".format(*pair), "", [str(labels[topic])], r"\d+"))
        order = [topic for _ in range(pieces // len(TOPICS) + 1) for topic in random.sample(topics, len(topics))]
        lines = ["{} and {} -> {}\n".format(*random.sample(random.choice(pairs[at]), 2), labels[at]) for at in order]
        return Scene(
            questions, [], lines[:pieces], {line for line, at in zip(lines, order, strict=True) if at in asked}
        )

    def write(self, context: list[str], question: Question, cell: Cell) -> tuple[str | list[Message], str]:
        return "".join(context), question.text


class Copying(SceneTask):
    """After the Forgetting Curve: a span of made-up words comes twice, and the end of the second is scored.

    So each scored token can be found half the context before it, and nowhere nearer.
    """

    name, family = "copying", "memory"
    has_depths = has_prose = uses_template = False
    is_teacher_forced = True
    full_size, fewest_pieces, max_new_tokens = 48, 8, 0

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        words = [draws.word() for _ in range(size + pieces)]
        scored, earlier = " ".join(words[:size]), " ".join(reversed(words[size:]))
        return Scene([Question("", earlier, [scored])], [], [f"{earlier} {scored}\n"])

    def write(self, context: list[str], question: Question, cell: Cell) -> tuple[str | list[Message], str]:
        return "".join(context), question.opening

    def is_settled(self, sample: Sample, reply: str) -> bool:
        return True
