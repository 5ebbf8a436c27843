"""With no memory for another copy of the weights, a check waits for the disk."""

import sys

import pytest
from support.scripted import python

pytestmark = pytest.mark.long

SCRIPT = """
    import resource, sys, time, psutil, torch, trackstop as ts
    from trackstop.checkpoints import statefile

    write = statefile.write
    statefile.write = lambda *arguments: (time.sleep(0.2), write(*arguments))  # A slow disk.
    model = torch.nn.ParameterList(torch.zeros(2**23) for _ in range(8))  # 256 MB
    for room in (0.7, 2.5):
        run = ts.track(model, offline=True, directory=sys.argv[1], progress=False, resume=str(room))
        limit = psutil.Process().memory_info().data + int(room * 2**28)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
        with run, torch.no_grad():
            for value in (3, 2, 1, 5):
                for weight in model:
                    weight.fill_(value)
                run.check(val_loss=value)
        resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
        restored = {weight[-1].item() for weight in model}
        print(restored, {weight[-1].item() for weight in ts.load_weights(model, run.result)})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_with_room_for_one_copy_or_none(tmp_path):
    assert python(SCRIPT, tmp_path).stdout == "{1.0} {1.0}\n" * 2
