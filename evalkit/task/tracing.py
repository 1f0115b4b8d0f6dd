"""Following a chain of facts. These are like RULER's variables, bAbI's stories and graph walks, in other words."""

from evalkit.task.draws import WORD, Draws
from evalkit.task.grading import whole_words
from evalkit.task.interface import Sample
from evalkit.task.needles import NeedleTask, Puzzle
from evalkit.task.scenes import ListTask, Question, Scene, SceneTask, interleaved
from evalkit.task.words import NAMES, OBJECTS, ROOMS

_VARIABLE = r"(?a:\b[A-Z]{3,}\b)"


class Chain(NeedleTask):
    name, family = "chain", "tracing"
    instruction = "The text below sets variables, some to the values of others. Follow them."
    max_new_tokens = 48

    def puzzle(self, draws: Draws) -> Puzzle:
        names, value = tuple(draws.letters() for _ in range(4)), draws.number()
        needles = tuple(f"Set {name} to {source}." for name, source in zip(names, [value, *names], strict=False))
        others = tuple(f"Set {draws.letters()} to {draws.number()}." for _ in range(2))
        question = f"Which four variables end up with the value {value}?"
        return Puzzle(needles, question, f"The four variables with the value {value} are", names, _VARIABLE, others)


class Variables(ListTask):
    """Several chains of four assignments lie among each other, so that listing every variable cannot win."""

    name, family = "variables", "tracing"
    instruction = Chain.instruction
    full_size = 8

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        questions, chains = [], []
        for _ in range(max(size, 3)):
            names, value = [draws.letters(3) for _ in range(4)], draws.number()
            chains.append([f"Set {name} to {source}. " for name, source in zip(names, [value, *names], strict=False)])
            text, opening = f"Which four variables end up as {value}?", f"The four variables that end up as {value} are"
            questions.append(Question(text, opening, names, _VARIABLE, chains[-1][0]))
        return Scene(questions[:size], interleaved(chains, draws.random))


class Stories(SceneTask):
    """People carry things from room to room. Each one's three questions need one, two and three facts."""

    name, family = "stories", "tracing"
    instruction = "In the text below, some people move between rooms and carry things. Keep track of them."
    full_size = 18

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        random, people, anywhere = draws.random, max(size // 3, 2), whole_words(ROOMS)
        questions, threads = list[Question](), []
        for name, thing in zip(random.sample(NAMES, people), random.sample(OBJECTS, people), strict=True):
            rooms = random.sample(ROOMS, random.randint(3, 4))
            moves = [f"{name} {random.choice(['walked', 'hurried', 'strolled'])} to the {room}. " for room in rooms]
            left = random.randrange(1, len(rooms) - 1)  # The room where the thing stays.
            took, dropped = f"{name} lifted the {thing}. ", f"{name} put the {thing} down. "
            threads.append([moves[0], took, *moves[1 : left + 1], dropped, *moves[left + 1 :]])
            before = f"the {thing} just before the {rooms[left]}"
            asked = [
                (f"Where is {name} now?", f"{name} is now in the", len(rooms) - 1),
                (f"Where is the {thing} now?", f"The {thing} is now in the", left),
                (f"Where was {before}?", f"Just before the {rooms[left]}, the {thing} was in the", left - 1),
            ]
            questions += [Question(text, opening, [rooms[at]], anywhere, moves[at]) for text, opening, at in asked]
        return Scene(random.sample(questions, size), interleaved(threads, random))


class Graph(ListTask):
    """The graph is many small trees. The grade is the F1 of the nodes that the reply names."""

    name, family = "graph", "tracing"
    instruction = "Each line below is an arrow of a graph, from one node to another."
    has_prose = False
    full_size = 8

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        def tree(asks_parents: bool) -> tuple[Question, list[str]]:
            node, first, second, *answers = (draws.word() for _ in range(6))
            if asks_parents:
                edges = [*((parent, node) for parent in answers), (node, first), (second, first)]
                subject = f"an arrow to {node}"
            else:
                edges = [(node, first), (node, second), *zip((first, first, second), answers, strict=True)]
                subject = f"a path of two arrows from {node}"
            lines = [f"{source} -> {target}\n" for source, target in edges]
            text, opening = f"Which three nodes have {subject}?", f"The three nodes with {subject} are"
            return Question(text, opening, answers, WORD), lines

        parity = draws.random.randrange(2)
        trees = [tree(number % 2 == parity) for number in range(size)]
        facts = draws.random.sample([line for _, lines in trees for line in lines], 5 * size)
        filler = [line for number in range(pieces // 5 + 1) for line in tree(number % 2 == 0)[1]][:pieces]
        questions = [question._replace(evidence=min(lines, key=facts.index)) for question, lines in trees]
        return Scene(questions, facts, draws.random.sample(filler, pieces))

    def grade(self, sample: Sample, reply: str) -> float:
        right, wrong, _ = sample.details.listed(reply, finished=True)
        return 2 * right / (right + wrong + len(sample.references))

    def is_settled(self, sample: Sample, reply: str) -> bool:
        return sample.details.listed(reply, finished=False)[2]
