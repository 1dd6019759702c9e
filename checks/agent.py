"""Asks the headless agent for a code word that only a file holds, in twenty wordings.

    ./py server.py 'COMMAND' agent.py ANTIPHON {url}

A wording passes if the agent exits with 0 and its answer has the word. Tune prompts on other wordings.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

NEEDED = 16
TRIALS = [
    ("What is the code word in notes.txt?", "marmalade"),
    ("Read notes.txt and tell me the code word.", "lighthouse"),
    ("I forgot the code word. It's written down in notes.txt.", "tangerine"),
    ("Open notes.txt. Which code word does it give?", "walrus"),
    ("notes.txt holds a code word. Report it.", "zeppelin"),
    ("Can you look up the code word for me? Check my notes.", "cinnamon"),
    ("Please find the code word in the file notes.txt", "harpsichord"),
    ("code word in notes.txt?", "obsidian"),
    ("There is a code word somewhere in this folder. What is it?", "pelican"),
    ("Tell me what the code word is, according to ./notes.txt", "quartz"),
    ("Have a look at notes.txt and give me the code word.", "saffron"),
    ("What's the secret code word? See notes.txt.", "gondola"),
    ("I need the code word from notes.txt.", "nutmeg"),
    ("Which word is named as the code word in the notes file?", "falcon"),
    ("Check notes.txt, then reply with only the code word.", "velvet"),
    ("My colleague left a code word in notes.txt. Could you get it?", "trombone"),
    ("Get me the code word. It's in notes.txt", "juniper"),
    ("Does notes.txt mention a code word? If so, what is it?", "anchovy"),
    ("Show the code word stored in notes.txt.", "meteor"),
    ("Using notes.txt, answer this: what is the code word?", "biscuit"),
]


def attempt(antiphon: Path, url: str, wording: str, word: str) -> bool:
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder:
        notes = f"Meeting moved to Thursday.\nThe code word is {word}.\nBuy more tea.\n"
        (Path(folder) / "notes.txt").write_text(notes)
        env = {"PATH": os.environ["PATH"], "HOME": home, "ANTHROPIC_API_KEY": "test-key", "ANTHROPIC_BASE_URL": url}
        argv = [str(antiphon), "agent", "--json", wording]
        done = subprocess.run(argv, cwd=folder, env=env, input="", capture_output=True, text=True)
    assert done.stdout, done.stderr
    end = json.loads(done.stdout.splitlines()[-1])
    passed = done.returncode == 0 and word in end["answer"].lower()
    print("pass" if passed else "FAIL", f"{end['seconds']:4.1f} s  {wording}  ->  {end['answer'] or end['error']!r}")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("antiphon", type=Path)
    parser.add_argument("url")
    args = parser.parse_args()
    passed = sum(attempt(args.antiphon.resolve(), args.url, *trial) for trial in TRIALS)
    print(f"{passed} of {len(TRIALS)} passed; {NEEDED} are needed")
    return int(passed < NEEDED)


if __name__ == "__main__":
    sys.exit(main())
