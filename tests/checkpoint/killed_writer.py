"""Really kills a writer before each of its changes to the file system, and checks what is left."""

import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import optlinear
from optlinear import LoRAConfig
from tests.support import LORA, NF4, load, perturb

CHANGES = {"os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir", "os.chmod"}


def visible(folder):
    return {f.name: f.read_bytes() for f in folder.iterdir() if f.is_file()}


def in_child(work):
    """Whether `work` ran to its end."""
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def killed_at(step, save, folder):
    count = itertools.count()

    def hook(event, arguments):
        if event in CHANGES and next(count) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    save(folder)


def with_a_full_disk(save, folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
    save(folder)


def check(save_old, save_new, root):
    save_old(root / "old")
    save_new(root / "new")
    old, new, folder = visible(root / "old"), visible(root / "new"), root / "target"
    assert old != new
    seen = []
    for step in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(root / "old", folder)
        if step == 0:
            assert in_child(lambda: with_a_full_disk(save_new, folder)) == 1
            assert visible(folder) == old
        status = in_child(lambda step=step: killed_at(step, save_new, folder))
        assert status in (0, -signal.SIGKILL)
        seen.append([old, new].index(visible(folder)))
        save_new(folder)
        assert visible(folder) == new
        assert sorted(f.name for f in folder.iterdir() if not f.is_symlink()) == sorted(new)
        if status == 0:
            break
    assert seen == sorted(seen) and seen.count(0) > 3 < seen.count(1), seen


def main(base, root):
    first, second = perturb(load(base, LORA)), perturb(load(base, LoRAConfig(2), NF4))
    check(lambda f: first.save_pretrained(f, state_dict=None), second.save_pretrained, root / "adapter")
    check(lambda f: optlinear.save_base(first, f), lambda f: optlinear.save_base(second, f), root / "base")

    def merge(name, size):
        return lambda f: optlinear.merge_and_overwrite_lora(
            base, root / name, f, overwrite=True, max_shard_size=size
        )

    check(merge("adapter/old", "70KB"), merge("adapter/new", "1GB"), root / "merged")
    print("every kill left one whole version")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
