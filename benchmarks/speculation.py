"""What speculation gains on real text, and what its steps cost at a large model's shapes.

    python benchmarks/speculation.py text [MODEL] [--draft DRAFT]
    python benchmarks/speculation.py steps MODEL [--eagle3 DRAFT] [--profile]

`text` compares plain decoding with lookup and with a draft model, one request at a time and at 256 concurrent. The
sides take turns, and each figure is the median of five runs, after one that fills the prefix cache.

`steps` times a step with three guesses and their drafting against a plain step, with the model's MTP head or an EAGLE-3
draft. The weights are random, so it says nothing of how many guesses hold. --profile needs what gpu_profile.py does.

Each model is a Hub id or a folder, and runs on the GPU if there is one.
"""

import argparse
import itertools
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from shardline.cluster.api.params.text_model import load_text_model
from shardline.models.arrays import Ints
from shardline.models.sharding import RankMapping
from shardline.workers.backends.devices import choose_device
from shardline.workers.engine.rank import Rank
from shardline.workers.requests import Output, Request, SamplingParams
from shardline.workers.settings import RankPlacement, ReplicaSettings, SpeculationSettings

CODE = '''\
def summarise(data):
    """Return the count, mean and range of a list of numbers."""
    if not data:
        raise ValueError("there is nothing to summarise")
    count = len(data)
    total = 0.0
    smallest = data[0]
    largest = data[0]
    for value in data:
        total += value
        if value < smallest:
            smallest = value
        if value > largest:
            largest = value
    return {"count": count, "mean": total / count, "range": largest - smallest}
'''
LETTER = (
    "Dear customer, thank you for your order of the third of March. We are sorry to tell you that the the parcel was "
    "held up at the depot, and will reach you two days later then we promised. You do not need to do anything. If it "
    "has not come by Friday, please write to us, and we will send another at no cost to you."
)
TASKS = {
    "edit code": f"Rename the variable total to running_sum, and give the whole function.\n\n```python\n{CODE}```",
    "edit prose": f"Correct the mistakes in this letter, and change nothing else:\n\n{LETTER}",
    "write freely": "Explain to a child why the sky is blue.",
}
MAX_TOKENS = 160
TURNS = 5
CROWD = 256
CONTEXT = 512
THREE_GUESSES = SpeculationSettings(max_tokens=3, adaptive=False)


@dataclass(frozen=True)
class Run:
    seconds: float
    token_ids: Ints
    """Those of all requests, in the order in which they came."""
    step_seconds: float
    """The median time from one step's tokens to the next's, while the most requests were decoding."""
    most_decoding: int
    num_steps: int
    num_guessed: int
    num_accepted: int

    @property
    def speed(self) -> float:
        return len(self.token_ids) / self.seconds


class TimedEngine:
    """One rank in this process, with no HTTP and no detokenizing."""

    def __init__(self, settings: ReplicaSettings) -> None:
        began = time.perf_counter()
        self._rank = Rank(settings, RankMapping(settings.layout, 0), RankPlacement(), lambda _: None)
        self._ids, self._ended = itertools.count(), SimpleQueue[int]()
        self._log: list[tuple[float, Output]] = []
        self._rank.start(self._deliver)
        self.close = self._rank.close
        method = settings.speculation.method if settings.speculation else "plain"
        print(f"{method}: started in {time.perf_counter() - began:.1f} s", flush=True)

    def run(self, asked: Sequence[Request], concurrency: int) -> Run:
        requests, before = [replace(each, id=next(self._ids)) for each in asked], self._rank.load()
        self._log.clear()
        began, num_submitted, num_ended = time.perf_counter(), 0, 0
        while num_ended < len(requests):
            if batch := requests[num_submitted : num_ended + concurrency]:
                self._rank.submit(batch)
                num_submitted += len(batch)
            num_ended += self._ended.get()
        (stamps, outputs), after = zip(*self._log, strict=True), self._rank.load()
        if errors := [finish.error for output in outputs for finish in output.finishes if finish.error]:
            raise SystemExit(errors[0])
        widths = np.array([len(np.unique(output.request_ids)) for output in outputs[1:]])
        return Run(
            stamps[-1] - began,
            np.concatenate([output.token_ids for output in outputs]),
            float(np.median(np.diff(stamps)[widths == widths.max()])),
            int(widths.max()),
            len(outputs),
            after.guessed_tokens - before.guessed_tokens,
            after.accepted_tokens - before.accepted_tokens,
        )

    def _deliver(self, output: Output) -> None:
        self._log.append((time.perf_counter(), output))
        if output.finishes:
            self._ended.put(len(output.finishes))


def median_run(runs: Sequence[Run]) -> Run:
    return sorted(runs, key=lambda run: run.speed)[len(runs) // 2]


def compare_on_text(plain: ReplicaSettings, draft: str | None) -> None:
    text = load_text_model(plain.open_checkpoint())
    assert text.template and text.tokenizer, "The model needs a tokenizer and a chat template."
    loads = {}
    for task, question in TASKS.items():
        prompt = text.template.render([{"role": "user", "content": question}], add_generation_prompt=True, variables={})
        token_ids = np.array(text.tokenizer.encode(prompt, add_special_tokens=False), np.int32)
        loads[task] = [Request(0, token_ids, MAX_TOKENS, SamplingParams(), text.eos_token_ids)]
    loads[f"all three, sampled, {CROWD} concurrent"] = [
        replace(request, sampling=SamplingParams(temperature=0.7, seed=seed))
        for seed, [request] in zip(range(2 * CROWD), itertools.cycle(loads.values()))
    ]
    methods = [None, SpeculationSettings(), *([SpeculationSettings(draft=draft)] if draft else [])]
    with ExitStack() as owner:
        engines = [owner.enter_context(closing(TimedEngine(replace(plain, speculation=each)))) for each in methods]
        for load, requests in loads.items():
            _, *turns = ([engine.run(requests, CROWD) for engine in engines] for _ in range(1 + TURNS))
            without, *others = map(median_run, zip(*turns, strict=True))
            print(f"{load}: {without.speed:,.0f} tok/s plain")
            for speculation, run in zip(filter(None, methods), others, strict=True):
                figures = f"{run.speed:,.0f} tok/s, {run.speed / without.speed:.2f} times"
                guesses = f"{run.num_accepted} of {run.num_guessed} guesses held in {run.num_steps} steps"
                same = "the same" if np.array_equal(run.token_ids, without.token_ids) else "different"
                answer = f"; the text is {same}" if len(requests) == 1 else ""
                print(f"  {speculation.method}: {figures}; {guesses}{answer}", flush=True)


def compare_steps(plain: ReplicaSettings, eagle3: str | None, profiles: bool) -> None:
    prompts = np.random.default_rng(0).integers(plain.open_checkpoint().config.vocab_size, size=(CROWD, 128))
    greedy = [Request(0, prompt.astype(np.int32), 128, SamplingParams(), frozenset()) for prompt in prompts]
    loads = {
        "batch 1, greedy": greedy[:1],
        "batch 1, sampled": [replace(greedy[0], sampling=SamplingParams(temperature=0.7))],
        f"{CROWD} concurrent": [replace(each, token_ids=each.token_ids[:16], max_tokens=32) for each in greedy],
    }
    plain_seconds: dict[str, float] = {}
    for speculation in None, replace(THREE_GUESSES, head="eagle3" if eagle3 else "mtp", draft=eagle3):
        with closing(TimedEngine(replace(plain, random_weights=True, speculation=speculation))) as engine:
            for load, requests in loads.items():
                run = engine.run(requests, CROWD)
                assert run.most_decoding == len(requests), f"Only {run.most_decoding} requests decoded together."
                cost = run.step_seconds / plain_seconds.setdefault(load, run.step_seconds)
                guesses = f", {cost:.2f} plain steps, with {run.num_guessed / run.num_steps:.1f} guesses"
                tokens = f"{len(np.unique(run.token_ids))} distinct tokens of {len(run.token_ids)}"
                print(f"  {load}: {1e3 * run.step_seconds:.3f} ms{guesses * bool(speculation)}; {tokens}", flush=True)
            if profiles:
                from gpu_profile import profiled  # It imports torch.

                with profiled("batch 1, greedy"):
                    print(f"{engine.run([replace(greedy[0], max_tokens=64)], 1).num_steps} steps")


def source(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(dest="mode", required=True)
    text, steps = modes.add_parser("text"), modes.add_parser("steps")
    text.add_argument("model", nargs="?", type=source, default="HuggingFaceTB/SmolLM2-360M-Instruct")
    text.add_argument("--draft", type=source)
    steps.add_argument("model", type=source)
    steps.add_argument("--eagle3", type=source, metavar="DRAFT", help="without it, the model's MTP head guesses")
    steps.add_argument("--profile", action="store_true", help="print where the GPU's time goes, by kernel")
    options = parser.parse_args()
    device = choose_device("auto")
    print(f"{options.model} on {device}", flush=True)
    plain = ReplicaSettings(options.model, device, max_seq_len=CONTEXT, max_running=CROWD, max_step_tokens=1024)
    if options.mode == "text":
        compare_on_text(replace(plain, max_kv_tokens=CROWD * CONTEXT), options.draft)
    else:
        compare_steps(plain, options.eagle3, options.profile)


if __name__ == "__main__":
    main()
