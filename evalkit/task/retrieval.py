"""Finding facts. These follow RULER (Hsieh et al., 2024), NoLiMa and MRCR in kind, not in wording."""

from collections.abc import Iterator
from difflib import SequenceMatcher

from evalkit.corpus.documents import Message
from evalkit.task import haystack
from evalkit.task.draws import WORD, Draws
from evalkit.task.grading import NUMBER, first_sentence, whole_words
from evalkit.task.interface import Cell, Sample
from evalkit.task.needles import NeedleTask, Puzzle
from evalkit.task.scenes import ListTask, Question, Scene, SceneTask, interleaved, questions_for
from evalkit.task.words import INDIRECT, NAMES, TOPICS

# In ASCII's sense of a word, because in Chinese no space stands round one.
_CODE = r"(?a:\b(?=[A-Z]*\d)(?=\d*[A-Z])[A-Z\d]{3,}\b|\b[A-Z]{3,}\b)"
_LOCKERS = "amber cedar coral falcon garnet hazel indigo juniper lotus marble otter pepper quartz raven"
_HAS_DIGIT = r"(?a:\b\d+(?:[.:]\d+)+|\b(?=[\w-]*\d)\w[\w-]{2,})"
_EVERYDAY = [word for topic in TOPICS for word in topic]
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")


class Passkey(NeedleTask):
    name = "passkey"
    instruction = "A pass key is hidden in the text below. Find it, because you will be asked for it."

    def puzzle(self, draws: Draws) -> Puzzle:
        key = draws.number()
        needle = f"The pass key is {key}. Keep it in mind: the pass key is {key}."
        return Puzzle((needle,), "What is the pass key?", "The pass key is", (key,))


class Catalogue(NeedleTask):
    name = "catalogue"
    instruction = "This is a shop's catalogue. It mentions one discount code."

    def filler(self, seed: int) -> Iterator[str]:
        return haystack.catalogue(seed)

    def puzzle(self, draws: Draws) -> Puzzle:
        code = draws.code()
        needle = f"Special offer: the discount code is {code}. Enter it when you pay."
        return Puzzle((needle,), "What is the discount code?", "The discount code is", (code,), _CODE)


def _locker_puzzle(draws: Draws, asked: int, subject: str, verb: str) -> Puzzle:
    """Four lockers, of which the first `asked` are asked for. `subject` has a place for each of their names."""
    names, numbers = draws.random.sample(_LOCKERS.split(), 4), tuple(draws.number() for _ in range(4))
    needles = tuple(f"The code of the {name} locker is {number}." for name, number in zip(names, numbers, strict=True))
    subject = subject.format(*names)
    question, opening = f"What {verb} the {subject}?", f"The {subject} {verb}"
    return Puzzle(needles[:asked], question, opening, numbers[:asked], distractors=needles[asked:])


class MultiKey(NeedleTask):
    name = "multi-key"
    instruction = "The text below gives the codes of several lockers. You will be asked for one."

    def puzzle(self, draws: Draws) -> Puzzle:
        return _locker_puzzle(draws, 1, "code of the {} locker", "is")


class MultiQuery(NeedleTask):
    name = "multi-query"
    instruction = "The text below gives the codes of several lockers. You will be asked for two."
    max_new_tokens = 48

    def puzzle(self, draws: Draws) -> Puzzle:
        return _locker_puzzle(draws, 2, "codes of the {} locker and the {} locker", "are")


class MultiValue(NeedleTask):
    name = "multi-value"
    instruction = "The text below names four winning tickets. You will be asked for all."
    max_new_tokens = 64

    def puzzle(self, draws: Draws) -> Puzzle:
        numbers = tuple(draws.number() for _ in range(4))
        needles = tuple(f"One of the winning tickets is {number}." for number in numbers)
        return Puzzle(needles, "What are the four winning tickets?", "The four winning tickets are", numbers)


class OneNeedle(SceneTask):
    """Each question has the only needle of its kind, so nothing in the haystack can be mistaken for it."""

    name, family = "one-needle", "retrieval"
    instruction = "A few facts are hidden in the text below. You will be asked for one."
    full_size, max_new_tokens = 8, 48

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        kinds = {"pass key": draws.number(7), "device identifier": draws.uuid()}
        kinds |= {"discount code": draws.code(), "secret word": draws.word()}
        between = draws.random.randrange
        kinds |= {"departure time": f"{between(10, 24)}:{between(10, 60)}", "founding year": str(between(1100, 1900))}
        kinds["software version"] = f"{between(2, 10)}.{between(10, 100)}.{between(10)}"
        kinds["seat"] = f"{between(10, 100)}{draws.random.choice('ABCDEFGHJK')}"
        questions = [
            Question(
                f"What is the {kind}?", f"The {kind} is", [value], f"{_HAS_DIGIT}|{WORD}", f"The {kind} is {value}. "
            )
            for kind, value in draws.random.sample(list(kinds.items()), size)
        ]
        return Scene(questions, [question.evidence for question in questions])


class DenseKeys(SceneTask):
    name, family = "dense-keys", "retrieval"
    instruction = "Each line below gives the number of one name. You will be asked for one."
    has_prose = False

    def size(self, ctx: int) -> int:
        return questions_for(ctx)

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        pairs = [(draws.word(), draws.number(7)) for _ in range(size + pieces)]
        lines = [f"The number of {key} is {value}.\n" for key, value in pairs]
        questions = [
            Question(f"What is the number of {key}?", f"The number of {key} is", [value], NUMBER, line)
            for (key, value), line in zip(pairs[:size], lines, strict=False)
        ]
        return Scene(questions, lines[:size], lines[size:])


class SeveralValues(ListTask):
    name, family = "several-values", "retrieval"
    instruction = "The text below gives four codes for each of several lockers. You will be asked for one locker's."
    full_size = 6

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        questions, threads = [], []
        for name in draws.random.sample(_LOCKERS.split(), max(size, 2)):
            codes, subject = [draws.number() for _ in range(4)], f"four codes of the {name} locker"
            threads.append([f"One code of the {name} locker is {code}. " for code in codes])
            questions.append(Question(f"What are the {subject}?", f"The {subject} are", codes, NUMBER, threads[-1][0]))
        return Scene(questions[:size], interleaved(threads, draws.random))


class SeveralKeys(ListTask):
    name, family = "several-keys", "retrieval"
    instruction = "The text below gives the codes of several people. You will be asked for four."
    full_size = 6

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        codes = {name: draws.number() for name in draws.random.sample(NAMES, 4 * max(size, 2))}
        facts = {name: f"The code of {name} is {code}. " for name, code in codes.items()}
        order, questions = draws.random.sample(list(facts.values()), len(facts)), []
        for start in range(0, 4 * size, 4):
            names = list(codes)[start : start + 4]
            subject, first = (
                "codes of {}, {}, {} and {}".format(*names),
                min(map(facts.__getitem__, names), key=order.index),
            )
            answers = [codes[name] for name in names]
            questions.append(Question(f"What are the {subject}?", f"The {subject} are", answers, NUMBER, first))
        return Scene(questions, order)


class Indirect(SceneTask):
    """The question shares no word of weight with its needle, so matching words cannot find it."""

    name, family = "indirect", "retrieval"
    instruction = "The text below mentions several people by name. You will be asked about one."
    full_size = 16

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        names, links = draws.random.sample(NAMES, max(size, 4)), draws.random.sample(INDIRECT, max(size, 4))
        questions = [
            Question(question, "That person's name is", [name], whole_words(NAMES), f"{name} {fact}. ")
            for name, (fact, question) in zip(names, links, strict=True)
        ]
        return Scene(draws.random.sample(questions, size), [question.evidence for question in questions])


class NthReply(SceneTask):
    """In a long chat, requests recur 2, 4 and 8 times. The grade is how like the wanted reply its words are."""

    name, family = "nth-reply", "retrieval"
    has_prose = False
    full_size, max_new_tokens = 14, 56

    def scene(self, draws: Draws, size: int, pieces: int) -> Scene:
        def turn(club: str) -> tuple[str, str]:
            motto = " ".join(draws.random.sample(_EVERYDAY, 5))
            return motto, f"User: Give me a motto for the {club} club.\nAssistant: {motto}.\n"

        clubs, questions, threads = draws.random.sample(_EVERYDAY, len(_EVERYDAY)), [], []
        for times in (2, 4, 8)[: 1 + (size >= 6) + (size >= 14)]:
            turns = list(map(turn, [club := clubs.pop()] * times))
            threads.append([text for _, text in turns])
            for ordinal, (motto, text) in zip(_ORDINALS, turns, strict=False):
                subject = f"{ordinal} motto for the {club} club"
                questions.append(Question(f"Repeat your {subject}.", f"My {subject} was:", [motto], evidence=text))
        questions, facts = draws.random.sample(questions, min(size, len(questions))), interleaved(threads, draws.random)
        return Scene(questions, facts, [turn(draws.random.choice(clubs))[1] for _ in range(pieces)])

    def write(self, context: list[str], question: Question, cell: Cell) -> tuple[str | list[Message], str]:
        if not cell.builder.framer.template:
            return "".join([*context, f"User: {question.text}\nAssistant: "]), question.opening
        turns = (line.split(": ") for piece in (*context, f"User: {question.text}") for line in piece.splitlines())
        return [{"role": role.lower(), "content": content} for role, content in turns], question.opening

    def grade(self, sample: Sample, reply: str) -> float:
        return SequenceMatcher(None, first_sentence(reply)[0][:20], sample.references[0].split()).ratio()

    def is_settled(self, sample: Sample, reply: str) -> bool:
        words, has_ended = first_sentence(reply)
        return has_ended or len(words) > 20
