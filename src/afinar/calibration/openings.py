"""How the texts begin that a model writes for its own calibration. All of these are model-written.

What the sample covers matters more than how good it is, so they spread over prose, conversation,
code, sums and languages, and leave the rest to sampling.
"""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Opening(NamedTuple):
    text: str
    is_request: bool = False
    """Whether it is a user's turn to answer, and not a text to continue."""


_SUBJECTS = (
    "the Roman Empire", "a naval battle", "a Gothic cathedral", "a river delta", "a tropical storm",
    "a jazz album", "a silent film", "a television series", "a football club",
    "an Olympic sprinter", "a medieval poet", "a general election", "a trade treaty",
    "the central bank", "contract law", "photosynthesis", "the immune system",
    "a species of beetle", "black holes", "organic chemistry", "prime numbers", "the steam engine",
    "a railway line", "computer networks", "a role-playing game", "Buddhism", "the Han dynasty",
    "baking bread", "a job interview", "a trip to Peru",
)  # fmt: skip
_FIRST_WORDS = (
    "The", "In 1", "In the", "After the", "On 2", "He was", "She was born", "It was",
    "According to", "During", "By", "Although", "When", "A", "At the", "Following", "I", "We",
    "Abstract\n", "Chapter", "History\n\n", "Reception\n\n", "LONDON -", '"', "Dear",
    "Early life\n\n", "The film", "The album", "The city of", "The species",
)  # fmt: skip
_REQUESTS = (
    *("Explain {}.", "What should I know about {}?", "Write a short story about {}."),
    *("List five facts about {}.", "Write an email to a colleague about {}."),
    *("Describe {} as JSON.", "Make a table about {}.", "Write an encyclopedia entry on {}."),
)
_CODE = (
    *("import ", "from ", "def ", "class ", '"""', "    def __init__(self", "#include <"),
    *("static int ", "function ", "const ", "public class ", "package main\n", "pub fn "),
    *("SELECT ", "#!/bin/bash\n", "<!DOCTYPE html>\n", '{\n  "', "    for ", "# Copyright "),
)
_LANGUAGES = ("Python", "Python", "Python", "JavaScript", "C++", "Java", "Rust", "SQL", "Bash")
_PROGRAMS = (
    "parses a date", "merges two sorted lists", "reads a CSV file", "retries a request",
    "walks a tree", "caches results", "validates its arguments", "counts words",
    "multiplies matrices", "logs errors",
)  # fmt: skip
_PEOPLE = ("Ana", "Ben", "Chen", "Dara", "Emma", "Farid", "Grace", "Tom", "A farmer", "A shop")
_THINGS = ("apples", "books", "tickets", "eggs", "boxes", "shirts", "stamps", "pens", "cakes")
_PROBLEMS = (
    "{who} buys {a} {things} for ${b} each and",
    "{who} has {c} {things}. Each day",
    "{who} sells {a} {things} an hour, and twice as many",
    "{who} drives {c} miles in {b} hours. If",
    "{who} earns ${c} a week and spends {a}% of",
    "There are {c} {things} in {b} rooms. Half of",
)
_SUMS = (
    "{who} has {c} {things}, gives away {a}, and sells the rest for ${b} each. What is the income?",
    "{who} needs {a} {things} a day, at ${b} each. What do they cost in {b} weeks?",
    "A price of ${c} rises by {a}%, and then falls by ${b}. What is it now?",
    "Solve {b}x + {a} = {c}, step by step.",
)
_FOREIGN = (
    *("La historia de", "El gobierno", "Le projet de", "Il était une fois", "Die Stadt", "Ich"),
    *("Nel corso del", "O Brasil", "Жизнь", "Это", "中国的", "我们", "日本の", "한국의", "في"),
    *("भारत", "Het is", "W Polsce", "Türkiye", "Việt Nam"),
)


def _article(draw: random.Random) -> Opening:
    subject = draw.choice(_SUBJECTS)
    return Opening(subject[0].upper() + subject[1:])


def _prose(draw: random.Random) -> Opening:
    return Opening(draw.choice(_FIRST_WORDS))


def _conversation(draw: random.Random) -> Opening:
    return Opening(draw.choice(_REQUESTS).format(draw.choice(_SUBJECTS)), True)


def _code(draw: random.Random) -> Opening:
    return Opening(draw.choice(_CODE).rstrip(" "))  # a space belongs to the next token


def _program(draw: random.Random) -> Opening:
    return Opening(f"Write {draw.choice(_LANGUAGES)} code that {draw.choice(_PROGRAMS)}.", True)


def _problem(draw: random.Random) -> Opening:
    return Opening(_with_numbers(draw.choice(_PROBLEMS), draw))


def _sum(draw: random.Random) -> Opening:
    return Opening(_with_numbers(draw.choice(_SUMS), draw), True)


def _foreign(draw: random.Random) -> Opening:
    return Opening(draw.choice(_FOREIGN))


def _with_numbers(form: str, draw: random.Random) -> str:
    a, b, c = draw.randint(10, 60), draw.randint(2, 12), draw.randint(60, 900)
    return form.format(who=draw.choice(_PEOPLE), things=draw.choice(_THINGS), a=a, b=b, c=c)


_KINDS: tuple[Callable[[random.Random], Opening], ...] = (
    *(_prose, _code, _conversation, _problem, _article, _foreign),
    *(_prose, _code, _sum, _prose, _program, _problem),
)


def openings(seed: int) -> Iterator[Opening]:
    """Without end. The kinds take turns, so that a small sample has them all."""
    draw = random.Random(seed)
    return (kind(draw) for kind in itertools.cycle(_KINDS))
