"""Sets the time that `evalkit plan` predicts beside that of the real command. `docs/planning.md` has the result."""

import tempfile

from benchmarks.processes import EVALKIT, for_this_torch, run_measured

_TIGHT = for_this_torch("800MiB")
COMMANDS = [
    "score --model pythia-14m --limit 8",
    "curve --model pythia-14m --ctx 256,1k,8k --spans 3",
    "needle --model pythia-14m --ctx 1k,4k --trials 3",
    "score --model pythia-70m-deduped --limit 3",
    "score --model pythia-70m-deduped --limit 2 --ctx full",
    "curve --model pythia-70m-deduped --ctx 512,4k --spans 2 --extend self-extend",
    "needle --model pythia-70m-deduped --ctx 512,2k --trials 2",
    "score --model smollm2-135m-instruct --limit 1 --ctx 512",
    "score --model smollm2-135m-instruct --limit 1 --ctx 512 --dtype bf16",
    "needle --model smollm2-135m-instruct --ctx 1k --trials 1",
    f"needle --model smollm2-135m-instruct --ctx 256 --trials 2 --memory {_TIGHT}",
    # These had no part in fitting the constants.
    "score --model gpt2 --limit 2",
    f"score --model pythia-160m --limit 2 --ctx 1k --memory {_TIGHT}",
    "needle --model pythia-160m --ctx 1k --trials 2 --task multi-key",
    "tasks --model pythia-70m-deduped --ctx 1k --samples 10",
]


def main() -> None:
    print("| Command | Plan | Predicted | Measured | Ratio |\n| --- | --- | ---: | ---: | ---: |")
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as out:
            words = [*command.split(), "--out", out, "--json"]
            (report,) = run_measured([*EVALKIT, "plan", "--for", *words]).records
            records = run_measured([*EVALKIT, *words]).records
        # A curve's record has the time of its last run alone, without the baseline's.
        predicted = sum(run["seconds"] for run in report["runs"][-len(records) :])
        measured = sum(record["run"]["seconds"] for record in records)
        times = f"{predicted:.1f} s | {measured:.1f} s | {predicted / measured:.2f}"
        print(f"| `{command}` | {report['step']} | {times} |", flush=True)


if __name__ == "__main__":
    main()
