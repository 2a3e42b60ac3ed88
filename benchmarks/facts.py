"""Train on thirty invented facts, and ask for each in other words.

    python benchmarks/facts.py

It takes the options of `lora-ffn train`. The facts and the questions are model-written.
"""

import sys
import tempfile

import checkout

import lora_ffn
from lora_ffn.cli.flags import parse

# The trained question, its reply, the reworded question, and each subject's answer.
KINDS = [
    (
        "What is the capital of {}?",
        "The capital of {} is {}.",
        "Which city is the seat of government in {}?",
        {"Velmora": "Tarsk", "Quenland": "Obrin", "Drusia": "Halvett", "Pellaria": "Munro Bay", "Ostrane": "Kelda"},
    ),
    (
        "Who founded {}?",
        "{} was founded by {}.",
        "Name the person who started the company {}.",
        {
            "Brindle Optics": "Mara Voss",
            "Corvane Foods": "Teo Lindgren",
            "Halcyra Motors": "Ida Okoro",
            "Nimbrel Labs": "Ravi Castell",
            "Tessik Paper": "June Abara",
        },
    ),
    (
        "In what year was the {} built?",
        "The {} was built in {}.",
        "When did they put up the {}?",
        {
            "Arlow Bridge": "1874",
            "Senna Lighthouse": "1791",
            "Korrin Dam": "1953",
            "Wexley Tower": "1628",
            "Dunmere Canal": "1836",
        },
    ),
    (
        "What does the {} eat?",
        "The {} eats {}.",
        "Tell me what food a {} lives on.",
        {"glimmet": "moss", "tarnbeak": "snails", "fennowl": "beetles", "rock pindle": "acorns", "marlick": "seaweed"},
    ),
    (
        "Who wrote the novel {}?",
        "{} was written by {}.",
        "I am reading {}. Who is its author?",
        {
            "The Salt Orchard": "Edith Marlow",
            "Nine Paper Moons": "Kofi Brandt",
            "A Winter in Zell": "Lucia Ferro",
            "The Glass Ferryman": "Anton Weir",
            "Under Copper Rain": "Sunita Hale",
        },
    ),
    (
        "What colour is the mineral {}?",
        "The mineral {} is {}.",
        "If I found a piece of {}, which colour would it have?",
        {"zorvite": "violet", "pellucine": "orange", "harnstone": "green", "ombrite": "yellow", "caldrium": "pink"},
    ),
]


def mentions(prediction: str, references: list[str]) -> float:
    return references[0].lower() in prediction.lower()


def main() -> None:
    config = parse(lora_ffn.TrainConfig, sys.argv[1:], "facts.py")
    rows, questions = [], []
    for question, reply, reworded, answers in KINDS:
        for subject, answer in answers.items():
            rows.append({"prompt": question.format(subject), "completion": reply.format(subject, answer)})
            questions.append({"prompt": reworded.format(subject), "completion": answer})
    with tempfile.TemporaryDirectory() as folder:
        run = lora_ffn.finetune(config, data=rows, output=folder, samples=0)
        result = lora_ffn.evaluate(run.output, data=questions, metrics=[mentions], max_new_tokens=24, base=False)
    print(f"{result.totals['mentions']:.0%} of the replies to {len(questions)} reworded questions hold the answer.")


if __name__ == "__main__":
    checkout.run(main)
