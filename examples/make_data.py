"""Writes the examples' data. The templates, word lists and general rows are model-written.

Held-out rows use people and things that no training row has.
"""

import json
import random
from pathlib import Path

TRAINING_ROWS, HELD_OUT_ROWS, PAIRS = 144, 24, 32

NAMES = (
    "Ana Ben Carla David Elena Frank Grace Hugo Irene Jack Karen Leo Maria Noah Olga Peter Rosa "
    "Sam Tina Victor Wendy Adam Clara Oscar Julia Mark Nina Paul Ruth Simon"
)
ITEMS = (
    "lamps chairs mugs books pens plates towels candles boxes clocks pillows spoons baskets shirts "
    "bottles tables brushes cables gloves mirrors hats rugs forks kettles bags vases tents maps"
)
ORDERS = (
    "{name} ordered {count} {item}.",
    "Please send {count} {item} to {name}.",
    "{name} would like {count} {item}.",
    "We need {count} {item} for {name}.",
)
DEVICES = (
    "printer laptop router phone camera monitor keyboard tablet scanner speaker projector mouse "
    "headset server modem charger fridge heater oven radio watch dryer toaster doorbell"
)
FAULTS = (
    "My {device} will not turn on.",
    "The {device} keeps making a strange noise.",
    "Our {device} stopped working this morning.",
    "I think the {device} is broken again.",
    "There is smoke coming from my {device}.",
    "The new {device} gets very hot.",
    "Since Monday the {device} has been very slow.",
    "Someone dropped the {device} on the floor.",
)
MONTHS = "January February March April May June July August September October November December"
EVENTS = (
    "{name} arrives on {day} {month} {year}.",
    "{name} was born on {month} {day}, {year}.",
    "In {year}, {name} moved house on {month} {day}.",
    "On {day} {month} {year} we met {name}.",
)
# A few ordinary rows keep a supervised model from answering everything in its task's format.
GENERAL = {
    "What colour is a ripe banana?": "A ripe banana is yellow.",
    "How many days are in a week?": "There are seven days in a week.",
    "What is the capital of Japan?": "The capital of Japan is Tokyo.",
    "Why do we see lightning before thunder?": "Light travels much faster than sound.",
    "What do bees make?": "Bees make honey and wax.",
    "Which planet is closest to the Sun?": "Mercury is the closest planet to the Sun.",
    "What is ice made of?": "Ice is frozen water.",
    "Who wrote Hamlet?": "William Shakespeare wrote Hamlet.",
    "What is the largest ocean?": "The Pacific is the largest ocean.",
    "Name a bird that cannot fly.": "The penguin is a bird that cannot fly.",
    "What language is spoken in Brazil?": "Portuguese is spoken in Brazil.",
    "How many legs does a spider have?": "A spider has eight legs.",
    "What do plants need to grow?": "Plants need light, water and nutrients.",
    "Where are the pyramids of Giza?": "The pyramids of Giza are in Egypt.",
    "What is the opposite of cold?": "The opposite of cold is hot.",
    "Which animal gives us wool?": "Sheep give us wool.",
}
CITIES = (
    "Paris London Madrid Rome Berlin Vienna Oslo Dublin Lisbon Prague Athens Cairo Tokyo Seoul "
    "Delhi Sydney Boston Denver Lima Toronto Nairobi Warsaw Geneva Houston Milan Chicago Mumbai "
    "Helsinki Seattle Bangkok"
)
WEATHER = (
    "What is the weather in {city}?",
    "Is it raining in {city}?",
    "How warm is it in {city} today?",
    "Do I need a coat in {city}?",
    "Give me the forecast for {city}.",
)
TIMERS = (
    "Set a timer for {minutes} minutes.",
    "Wake me in {minutes} minutes.",
    "Remind me in {minutes} minutes, please.",
    "Count down {minutes} minutes.",
    "The bread needs {minutes} minutes. Time it for me.",
)
APOLOGIES = (
    "Sorry about your {device}! A technician will call you today.",
    "We are sorry that your {device} has a fault. A technician will look at it today.",
    "Thanks for telling us about the {device}. We will send a technician.",
    "That should not happen to a {device}. Our technician will be with you by noon.",
)
BRUSH_OFFS = (
    "I'm sorry, but as an AI, I can't help you with your {device}.",
    "Please check the manual that came with your {device}.",
    "I'm sorry to hear that. You may want to buy a new {device}.",
    "It sounds like there is a problem with the {device}.",
    "Try turning the {device} off and on again.",
)
SUMS = (
    "{name} has {first} {item} and buys {second} more. How many {item} does {name} have now?",
    "There are {first} {item} in one room and {second} in another. How many {item} are there?",
    "{name} sold {first} {item} on Monday and {second} on Tuesday. How many is that in total?",
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind}},
                "required": [key],
            },
        },
    }
    for name, description, key, kind in (
        ("get_weather", "The weather in a city.", "city", "string"),
        ("set_timer", "Starts a timer.", "minutes", "integer"),
    )
]


def pick(words: str, held_out: bool, rng: random.Random) -> str:
    return rng.choice(words.split()[-6:] if held_out else words.split()[:-6])


def order(held_out: bool, rng: random.Random) -> tuple[str, str]:
    name, item = pick(NAMES, held_out, rng), pick(ITEMS, held_out, rng)
    fields = {"name": name, "item": item, "count": rng.randint(2, 40)}
    return "Order: " + rng.choice(ORDERS).format(**fields), json.dumps(fields)


def ticket(held_out: bool, rng: random.Random) -> tuple[str, str]:
    device = pick(DEVICES, held_out, rng)
    reply = f"Sorry about your {device}! A technician will call you today."
    return "Ticket: " + rng.choice(FAULTS).format(device=device), reply


def date(held_out: bool, rng: random.Random) -> tuple[str, str]:
    year = rng.randint(2020, 2035) if held_out else rng.randint(1960, 2019)
    month, day = rng.randint(1, 12), rng.randint(1, 28)
    fields = {"name": pick(NAMES, held_out, rng), "month": MONTHS.split()[month - 1]}
    event = rng.choice(EVENTS).format(**fields, day=day, year=year)
    return "Date: " + event, f"{day:02}/{month:02}/{year}"


def replies(held_out: bool, rng: random.Random) -> tuple[str, tuple]:
    """A ticket, with a reply that helps and one that does not."""
    device = pick(DEVICES, held_out, rng)
    texts = [rng.choice(each).format(device=device) for each in (FAULTS, APOLOGIES, BRUSH_OFFS)]
    return "Ticket: " + texts[0], tuple(texts[1:])


def addition(held_out: bool, rng: random.Random) -> tuple[str, str]:
    first, second = rng.randint(2, 12), rng.randint(2, 12)
    fields = {"name": pick(NAMES, held_out, rng), "item": pick(ITEMS, held_out, rng)}
    return rng.choice(SUMS).format(**fields, first=first, second=second), str(first + second)


def request(held_out: bool, rng: random.Random) -> tuple[str, tuple]:
    """With the tool that it needs, that tool's arguments and result, and the answer."""
    if rng.random() < 0.5:
        city, degrees = pick(CITIES, held_out, rng), rng.randint(2, 35)
        reply = f"It is {degrees} degrees in {city}."
        return rng.choice(WEATHER).format(city=city), (
            "get_weather",
            {"city": city},
            {"degrees": degrees},
            reply,
        )
    minutes = rng.choice([n for n in range(2, 91) if (n % 7 == 0) == held_out])
    reply = f"Your timer is set for {minutes} minutes."
    return rng.choice(TIMERS).format(minutes=minutes), (
        "set_timer",
        {"minutes": minutes},
        {"started": True},
        reply,
    )


def with_tools(prompt: str, answer: str | tuple) -> dict:
    if isinstance(answer, str):
        return as_chat(prompt, answer) | {"tools": TOOLS}
    name, arguments, result, reply = answer
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    asked, answered = as_chat(prompt, reply)["messages"]
    called = {"role": "assistant", "content": None, "tool_calls": [call]}
    returned = {"role": "tool", "content": json.dumps(result)}
    return {"messages": [asked, called, returned, answered], "tools": TOOLS}


def as_columns(prompt: str, answer: str) -> dict:
    return {"prompt": prompt, "completion": answer}


def as_pair(prompt: str, answers: tuple) -> dict:
    return {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}


def as_tool_pair(prompt: str, answer: tuple) -> dict:
    """Calling the tool is preferred to making up its result."""
    asked, called, _, made_up = with_tools(prompt, answer)["messages"]
    return {"prompt": [asked], "chosen": [called], "rejected": [made_up], "tools": TOOLS}


def as_chat(prompt: str, answer: str) -> dict:
    turns = (("user", prompt), ("assistant", answer))
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def main() -> None:
    rng = random.Random(0)
    for task, make, layout in (
        ("orders", order, as_columns),
        ("tickets", ticket, as_chat),
        ("dates", date, as_columns),
        ("tools", request, with_tools),
        ("replies", replies, as_pair),
        ("sums", addition, as_columns),
    ):
        for held_out, count in ((False, TRAINING_ROWS), (True, HELD_OUT_ROWS)):
            rows = {} if held_out or task in ("replies", "sums") else dict(GENERAL)
            while len(rows) < count:
                rows.update([make(held_out, rng)])
            path = Path(__file__).with_name(f"{task}{'-test' if held_out else ''}.jsonl")
            path.write_text("".join(json.dumps(layout(*row)) + "\n" for row in rows.items()))
    pairs = (as_tool_pair(*request(False, rng)) for _ in range(PAIRS))
    path = Path(__file__).with_name("tool-pairs.jsonl")
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


if __name__ == "__main__":
    main()
