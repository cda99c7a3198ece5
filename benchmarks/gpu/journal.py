"""The file through which workers hand over their records. A killed worker loses nothing that it wrote."""

import json

_FILE = "journal.jsonl"


def write(folder, record):
    # One unbuffered write to the end of the file, so that several workers' lines do not mix.
    with open(folder / _FILE, "ab", buffering=0) as file:
        file.write(json.dumps(record).encode() + b"\n")


def read(folder):
    path = folder / _FILE
    if not path.exists():
        return []
    # What follows the last newline is still being written.
    lines = path.read_bytes().split(b"\n")[:-1]
    return [json.loads(line) for line in lines]


class Relay:
    """Prints each new record of the journal, and adds it to the user's file."""

    def __init__(self, folder, output):
        self.folder = folder
        self.output = output
        self.records = []

    def add(self, record):
        write(self.folder, record)
        self.pass_on()

    def pass_on(self):
        for record in read(self.folder)[len(self.records) :]:
            self.records.append(record)
            line = json.dumps(record)
            with open(self.output, "a") as file:
                print(line, file=file)
            print(line, flush=True)
