"""Write the generated tasks of docs/rewards.md into a folder: cities, people and sums, each with a test file.

python benchmarks/checked_tasks.py tasks

The phrases are model-written. Names and cities in the test files occur in no training row.
"""

import json
import random
import sys
from pathlib import Path

NAMES = ["Tom", "Mara", "Ivan", "Lena", "Omar", "Rosa", "Hugo", "Nina", "Ravi", "Emma", "Paul", "Sara", "Noah", "Ines"]
CITIES = ["Cairo", "Oslo", "Lima", "Rome", "Tokyo", "Paris", "Delhi", "Berlin", "Madrid", "Dublin"]
TEST_NAMES = ["Yuki", "Carl", "Vera", "Amir", "Lucy", "Owen"]
TEST_CITIES = ["Seoul", "Vienna", "Boston", "Lagos", "Prague", "Sydney"]
JOBS = ["baker", "nurse", "pilot", "teacher", "farmer", "lawyer", "painter", "chemist"]
STORIES = (
    "{name}, a {age}-year-old {job}, lives in {city}.",
    "{name} is {age} and works as a {job} in {city}.",
    "{name}, {age}, is a {job} who moved from {other} to {city}.",
    "Born in {other}, {name} is now a {age}-year-old {job} in {city}.",
)
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def write_tasks(folder: Path, suffix: str, count: int, names: list[str], cities: list[str]) -> None:
    draw = random.Random(count)
    with (folder / f"cities{suffix}.jsonl").open("w") as asked, (folder / f"people{suffix}.jsonl").open("w") as people:
        for _ in range(count):
            name, (city, other) = draw.choice(names), draw.sample(cities, 2)
            story = draw.choice(STORIES).format(
                name=name, age=draw.randint(20, 69), job=draw.choice(JOBS), city=city, other=other
            )
            question = f"{story} Which city does {name} live in? Answer in one word."
            print(json.dumps({"prompt": question, "answer": city}), file=asked)
            request = f'{story} Reply with only a JSON object with the keys "name" and "age".'
            print(json.dumps({"prompt": request}), file=people)


def write_sums(path: Path, pairs: list[tuple[int, int]]) -> None:
    path.write_text("".join(json.dumps({"prompt": f"What is {a} + {b}?", "answer": a + b}) + "\n" for a, b in pairs))


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    write_tasks(target, "", 160, NAMES, CITIES)
    write_tasks(target, "-test", 100, TEST_NAMES, TEST_CITIES)
    pairs = random.Random(0).sample([(a, b) for a in range(10, 100) for b in range(10, a)], 420)
    write_sums(target / "sums.jsonl", pairs[:320])
    write_sums(target / "sums-test.jsonl", pairs[320:])
    (target / "person.json").write_text(json.dumps(PERSON))
