"""Compare evaluations on IFEval: strict accuracy, and whether the replies still answer their prompts.

python -m experiments.benchmarks.ifeval UNTRAINED [TRAINED ...]

Each argument is the `--out` folder of a `drillyard eval ifeval`. The others are compared with the first.
"""

import argparse
import re
import zlib
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModel, AutoTokenizer

from experiments.benchmarks.compare import difference, scored_rows

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_COPIED_WORDS = 4


def own_words(reply: str, prompt: str) -> str:
    """Return the reply without the runs of four words that it copies from the prompt, so an echo counts for nothing."""
    words, asked = (re.findall(r"\w+", text.lower()) for text in (reply, prompt))
    runs = {tuple(asked[start : start + _COPIED_WORDS]) for start in range(len(asked) - _COPIED_WORDS + 1)}
    starts = [start for start in range(len(words)) if tuple(words[start : start + _COPIED_WORDS]) in runs]
    copied = {start + offset for start in starts for offset in range(_COPIED_WORDS)}
    return " ".join(word for place, word in enumerate(words) if place not in copied)


@torch.no_grad()
def on_topic(prompts: list[str], replies: list[str]) -> list[float]:
    """Return 1 for each reply whose own prompt is among the five nearest to it, by a sentence encoder."""
    tokenizer, model = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)

    def embedded(text: str) -> torch.Tensor:
        states = model(**tokenizer(text, truncation=True, max_length=256, return_tensors="pt")).last_hidden_state
        return torch.nn.functional.normalize(states[0].mean(0), dim=0)

    asked, said = (torch.stack(list(map(embedded, texts))) for texts in (prompts, map(own_words, replies, prompts)))
    return [float(place in nearest) for place, nearest in enumerate((said @ asked.T).topk(5).indices.tolist())]


def loops(reply: str) -> bool:
    """Return whether a reply repeats itself so much that it compresses to under a quarter of its size."""
    return len(zlib.compress(text := reply.encode())) < len(text) / 4


def main() -> None:
    """Print each folder's measures, and their paired differences from the first folder's."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    first: dict[str, list[float]] = {}
    for folder in parser.parse_args().folders:
        rows = scored_rows(folder)
        followed, asked = (
            sum(row["metrics"][key] for row in rows) for key in ("instructions_followed", "instructions")
        )
        length = fmean(len(row["action_ids"] or ()) for row in rows)
        print(f"{folder}: {len(rows)} prompts, {length:.0f} tokens a reply")
        print(f"  by instruction: {followed / asked:.3f}")
        scores, looping = [row["score"] for row in rows], [float(loops(row["action"])) for row in rows]
        relevant = on_topic([row["observation"] for row in rows], [row["action"] for row in rows])
        answers = [near * (1 - repeats) for near, repeats in zip(relevant, looping, strict=True)]
        measures = {
            "by prompt": scores,
            "on topic": relevant,
            "loops": looping,
            "answers, being on topic without a loop": answers,
            "by prompt, counting only answers": list(map(min, scores, answers)),
            "cut off": [float(row["cut_off"]) for row in rows],
        }
        for name, values in measures.items():
            before = first.setdefault(name, values)
            print(f"  {name}: {fmean(values):.3f}" + ("" if before is values else f", {difference(before, values)}"))


if __name__ == "__main__":
    main()
